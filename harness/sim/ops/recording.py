"""Ops that do not run at their launch: those queued behind a collective, and those in a CUDA graph.

The program needs such an op's results at once, and the errors in its arguments. So the op is first
rehearsed on dummies. Its results keep their memory, and each real run fills that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from harness._compat.autograd import unobserved
from harness._util import callers, regions
from harness._util.patching import wrap
from harness.errors import HarnessError, add_note
from harness.sim.machine import CPU, limits, machine
from harness.sim.machine.activity import activity
from harness.sim.machine.captures import Capture, captures
from harness.sim.machine.clocks import Launch
from harness.sim.machine.observers import Touch
from harness.sim.machine.pending import Queued, Task, as_a_kernel, pending, uses_in
from harness.sim.memory import storages, values
from harness.sim.ops import generators, host_ops, planning
from harness.sim.ops.call import Call
from harness.sim.ops.schemas import blocks_the_host, leaves, map_tensors

RUN_NOW = object()


def intercept(call: Call, compute: Callable[..., Any]) -> Any:
    """Record the op if it cannot run yet, and return its results. Or else return ``RUN_NOW``."""
    launch = call.launch
    if launch is not None and (capture := captures.get(launch.stream)) is not None:
        if call.op.fills_results:
            recorded = _Recorded(call, compute, capture)
            result = recorded.rehearse_or_plan()
            capture.steps.append(recorded.replay)
            return result
    elif after := pending.before(call.touches):
        if launch is None or not _is_on_one_device(call):
            pending.finish(after)
        elif not pending.finish_soon(after):
            return _queue(call, compute, launch, after)
    return RUN_NOW


def run_kernel(launch: Launch | None, touches: Sequence[Touch], run: Callable[[], object]) -> None:
    """Run, queue or capture a kernel that returns nothing, and holds its host views."""
    if launch is not None and (capture := captures.get(launch.stream)) is not None:
        capture.steps.append(functools.partial(_Memory(touches).run_or_queue, run))
    elif pending.tasks:
        _Memory(touches).run_or_queue(run, launch)
    else:
        run()


class _Memory:
    """What a kernel uses. It keeps the host's memory alive, and not the device's."""

    def __init__(self, touches: Sequence[Touch]) -> None:
        self.uses, self.new_bytes = uses_in(touches), 0
        self.storages = [block.host for block, _, _ in touches if hasattr(block, "host")]

    def add_result(self, host: Tensor) -> None:
        start, end = regions.span(storages.view_of(host))
        self.storages.append(storage := host.untyped_storage())
        self.new_bytes += 0 if values.is_missing(host) else end - start
        if start < end:
            self.uses.append(((storage.data_ptr() + start, storage.data_ptr() + end), True))

    def run_or_queue(self, run: Callable[[], object], launch: Launch | None) -> None:
        after = pending.conflicts(self.uses)
        if launch is None:
            pending.finish(after)
        elif after and not pending.finish_soon(after):
            self.queue(run, launch, after)
            return
        with as_a_kernel(), activity.computing():
            run()

    def queue(self, run: Callable[[], object], launch: Launch, after: Sequence[Task]) -> None:
        task = Queued(functools.partial(_run_queued, run), self.uses, after)
        task.is_late, task.nbytes = True, self.new_bytes
        pending.add(task, self.storages)
        pending.put_on_stream(task, launch)
        pending.queue(launch.stream, task)
        pending.go_past(task)


def _run_queued(run: Callable[[], object]) -> None:
    with activity.computing(is_queued=True):
        run()


def _is_on_one_device(call: Call) -> bool:
    """Whether the host has no part in it, and its results are plain tensors of known shapes."""
    op = call.op
    if call.index is None or (
        op.may_block_the_host and blocks_the_host(op.short, call.args, call.kwargs)
    ):
        return False
    tensors = leaves([*call.args, *call.kwargs.values()])
    is_upload = call.op.copies_from is not None and any(each.is_cpu for each in tensors)
    return not is_upload and all(each.layout is torch.strided for each in tensors)


def _queue(call: Call, compute: Callable[..., Any], launch: Launch, after: list[Task]) -> Any:
    recorded = _Recorded(call, compute)
    try:
        result = recorded.rehearse()
    except Exception:
        plan = planning.plan(call.op, call.host_args, call.host_kwargs, [])
        if plan.error is not None and not issubclass(plan.error[0], NotImplementedError):
            raise
        pending.finish(after)  # it may have failed only on the dummies' values
        return RUN_NOW
    recorded.memory.queue(recorded.with_seed(), launch, after)
    return result


class _Recorded:
    """One call of an op, with its numbers and CPU tensors as they were at the launch."""

    def __init__(
        self, call: Call, compute: Callable[..., Any], capture: Capture | None = None
    ) -> None:
        self._op, self._compute, self.memory = call.op, compute, _Memory(call.touches)
        self._site = call.launch and call.launch.site
        self._args, self._kwargs = [*call.host_args], {**call.host_kwargs}
        self._next_seed: Callable[[], int] | None = None
        if call.op.is_random and call.op.draws(self._args):
            generator = generators.named_in(call.index, self._args, self._kwargs)
            self._next_seed = (
                generators.draw_at_replay(capture, generator) if capture else generator.advance
            )
        self._results: list[Tensor | None] = []  # None for an argument that it returns
        self._constants: set[int] = set()  # the ids of the arguments that the host has read
        if call.op.copies_from is None:
            on_host = {id(each) for each in call.read_on_host}
            self._args, self._kwargs = self._convert(lambda each: self._freeze(each, on_host))

    def _freeze(self, host: Tensor, on_host: set[int]) -> Tensor:
        if id(host) in on_host:
            # Attention returns its seed on the CPU, and backward must get that of the latest run.
            if not hasattr(host.untyped_storage(), "is_recorded"):
                with unobserved():
                    host = host.clone()
            self._constants.add(id(host))
        return host

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> tuple[list[Any], dict[str, Any]]:
        kwargs = {name: map_tensors(convert, each) for name, each in self._kwargs.items()}
        return map_tensors(convert, self._args), kwargs

    def rehearse(self) -> Any:
        """Run it on dummies, and return what the op is to return."""
        real: dict[int, tuple[Tensor, Tensor]] = {}  # by the dummy's id

        def dummy_for(host: Tensor) -> Tensor:
            if id(host) in self._constants:
                return host
            dummy = _dummy_like(host)
            real[id(dummy)] = dummy, host
            return dummy

        errors = len(machine.late_errors)
        try:
            with machine.acting_as(None):
                args, kwargs = self._convert(dummy_for)
                result = self._call(args, kwargs, 0 if self._next_seed else None)
        finally:
            del machine.late_errors[errors:]  # a dummy's value has set off a device's assert
        if any(dummy.shape != host.shape for dummy, host in real.values()):
            raise NotImplementedError("it resizes an argument")
        return self._keep(tree_map_only(Tensor, lambda t: real.get(id(t), (t, t))[1], result))

    def rehearse_or_plan(self) -> Any:
        """For a capture, which cannot wait for the true values. Its results read as NaN."""
        try:
            result = self.rehearse()
        except Exception:
            tensors: list[Tensor] = []
            plan = planning.plan(self._op, self._args, self._kwargs, tensors)
            if plan.error is not None:
                raise
            for at, new in plan.resized:
                tensors[at].resize_(new.shape).as_strided_(new.shape, new.strides)
                self.memory.add_result(tensors[at])
            result = self._keep(_planned(plan.result, tensors))
        for each in self._results:
            if each is not None:
                with host_ops.unwatched():
                    storages.poison(each)
        return result

    def _keep(self, result: Any) -> Any:
        tensors, given = _tensors_in(result), {*map(id, _tensors_in([self._args, self._kwargs]))}
        if any(each.layout is not torch.strided or each.is_nested for each in tensors):
            raise limits.refusal(self._op.name, "graphs of sparse tensors", "Use dense ones")
        if not tensors and result is not None:
            raise limits.refusal(self._op.name, "graphs of ops that give a number", "Move it out")
        # An alias, since the program may hold a result on the CPU, whose version autograd checks.
        self._results = [None if id(each) in given else each.data for each in tensors]
        for each in self._results:
            if each is not None:
                vars(each.untyped_storage())["is_recorded"] = True
                self.memory.add_result(each)
        return result

    def with_seed(self) -> Callable[[], None]:
        """Draw the seed of one run now, and return that run."""
        return functools.partial(self._run, self._next_seed() if self._next_seed else None)

    def replay(self, launch: Launch | None) -> None:
        self.memory.run_or_queue(self.with_seed(), launch)

    def _call(self, args: list[Any], kwargs: dict[str, Any], seed: int | None) -> Any:
        if seed is None:
            return self._compute(*args, **kwargs)
        return generators.run_seeded(self._op, self._compute, seed, args, kwargs)

    def _run(self, seed: int | None) -> None:
        try:
            result = self._call(self._args, self._kwargs, seed)
        except Exception as error:
            line = callers.describe(callers.line_of(self._site))
            add_note(error, f"{self._op.name} was launched at {line}, and ran later.")
            raise
        copy = host_ops.for_host_views("copy_")
        for kept, new in zip(self._results, _tensors_in(result), strict=True):
            if kept is not None and kept.shape != new.shape:
                raise HarnessError(f"the shape of {self._op.name}'s result depends on its values.")
            if kept is not None:
                copy(kept, new)


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def _dummy_like(host: Tensor) -> Tensor:
    """Make a tensor of that layout, with values that most ops accept: 1, or 0 for an index."""
    view = host.shape, host.stride(), 0, host.dtype
    nbytes = regions.span(view)[1]
    if values.is_missing(host):
        return storages.tensor_at(values.new_storage(nbytes), view)
    number = values.is_float(host.dtype) or host.dtype is torch.bool
    flat = torch.full((nbytes // host.itemsize,), number, dtype=host.dtype, device=CPU)
    return flat.as_strided(*view[:2])


def _planned(result: Any, tensors: list[Tensor]) -> Any:
    if isinstance(result, planning.Given):
        return tensors[result.at]
    if isinstance(result, planning.New):
        return torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device=CPU)
    if isinstance(result, list | tuple):
        return type(result)([_planned(each, tensors) for each in result])
    return result


def install() -> None:
    @wrap(torch._C, "_set_default_dtype")
    def set_default_dtype(original: Any, dtype: torch.dtype) -> None:
        """Let the queued ops run first, since they may depend on it."""
        if dtype is not torch.get_default_dtype():
            pending.finish([t for t in tuple(pending.tasks) if isinstance(t, Queued) and t.is_late])
        original(dtype)
