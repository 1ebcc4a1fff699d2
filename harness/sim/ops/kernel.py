"""The one path that every op on a simulated device takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from harness._compat.dispatcher import native
from harness._util.callers import where
from harness.sim.machine import limits, machine
from harness.sim.machine.activity import activity
from harness.sim.machine.captures import captures
from harness.sim.machine.pending import AUTOCAST_CPU, pending
from harness.sim.ops import (
    copies,
    generators,
    host_ops,
    picking,
    planning,
    recording,
    rules,
    schemas,
    workspaces,
)
from harness.sim.ops.call import Call
from harness.sim.ops.recording import RUN_NOW
from harness.stand_ins import state

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_observers, _tasks = machine.observers, pending.tasks


class Kernel:
    """One op. It is analysed on first use, since a rank registers thousands and calls a few.

    ``compute`` stands in for the op's CPU kernel, and takes the same arguments.
    """

    def __init__(self, name: str, compute: Callable[..., Any] | None = None) -> None:
        self._name = name
        self._stand_in = compute

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_busy = activity.here.flag
        is_busy[0] = activity.pid
        try:
            call = Call(self._op, args, kwargs)  # binds the arguments
            if call.conflict is not None and not call.op.may_mix_devices:
                return _run_on_mixed_devices(call)
            may_be_large = call.has_large_input or call.op.size_arguments
            if may_be_large and not state.is_on and planning.may_be_large(call):
                call.planned = planning.allocate(call)
            if call.op.copies_from is not None and copies.crosses_devices(call):
                return copies.run(call, self._execute)  # the same steps, on two devices' streams
            call.launch = _launch(call)
            result = call.wrap(self._execute(call))
            if call.op.has_workspace and call.index is not None:
                workspaces.take(call.op.short, call.index, args)
            return result
        finally:
            is_busy[0] = 0

    @functools.cached_property
    def _op(self) -> schemas.Op:
        return schemas.Op(self._name)

    @functools.cached_property
    def _compute(self) -> Callable[..., Any]:
        compute = self._stand_in or self._op.overload._op
        if state.is_on:
            compute = functools.partial(host_ops.run_for_device, self._op, compute)
        return rules.around(self._name, compute)

    def _execute(self, call: Call) -> Any:
        # The first test is the quicker. CPU autocast is meant for the user's CPU tensors.
        if _is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
            with torch._C._ExcludeDispatchKeyGuard(AUTOCAST_CPU):
                return self._execute(call)
        if (_tasks or captures) and (
            result := recording.intercept(call, self._compute)
        ) is not RUN_NOW:
            return result
        args, kwargs = call.host_args, call.host_kwargs
        try:
            if call.op.is_random and call.op.draws(args):
                seed = generators.named_in(call.index, args, kwargs).advance()
                result = generators.run_seeded(call.op, self._compute, seed, args, kwargs)
            else:
                result = self._compute(*args, **kwargs)
        except NotImplementedError as error:
            if "from the 'CPU' backend" not in str(error):
                raise
            raise _no_cpu_kernel(self._name) from None
        if state.is_on and call.index is None:  # the result is the program's own CPU tensor
            schemas.map_tensors(host_ops.watch_if_lacking, result)
        if _observers.computed and call.launch is not None and call.op.fills_results:
            _observers.tell("computed", call.launch)
        return result


def _launch(call: Call) -> Any:
    """Queue the op on the current stream, and make the host wait where CUDA does."""
    if call.index is None:
        return None
    op, stream = call.op, machine.current_stream(call.index)
    if op.short in picking.OPS:
        picking.correct_touches(call)
    for tensor in call.read_on_host:
        _observers.tell("host_used", op.short, tensor, False)
    blocks = op.may_block_the_host and schemas.blocks_the_host(op.short, call.args, call.kwargs)
    if blocks:
        machine.announce_sync("item" if op.short == "_local_scalar_dense" else op.short)
    launch = machine.launch(stream, op.short, call.touches, op.fills_results)
    if machine.late_errors and op.fills_results:
        machine.raise_late_error()
    if blocks:
        machine.synchronize(machine.record(stream))
    return launch


def _run_on_mixed_devices(call: Call) -> Any:
    # These work through other ops, which each decide: one list may span several devices.
    if call.op.short.startswith("_foreach_") or call.op.short == "_pack_padded_sequence":
        return native(call.op.name)(*call.args, **call.kwargs)
    assert call.conflict is not None
    name, device = call.conflict
    error = RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{call.device} and {device}! In {call.op.name}, {call.first_name!r} is on {call.device} "
        f"and {name!r} is on {device}. Called at {where()}."
    )
    _observers.tell("faulted", error)
    raise error


def _no_cpu_kernel(name: str) -> NotImplementedError:
    if name.startswith("aten::"):
        return limits.refusal(name, "kernel for it, since the CPU has none", "Use another op")
    return limits.refusal(
        name,
        "GPU for a compiled CUDA kernel, and finds no CPU kernel for this op",
        f"Give it one with torch.library.register_kernel({name!r}, 'cpu', function)",
    )
