"""Where a collective on a simulated device enters, from the dispatcher and from Python."""

import contextlib
import datetime
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from harness._util.callers import where
from harness._util.patching import wrap
from harness.sim.machine import CPU, machine
from harness.sim.machine.captures import captures
from harness.sim.nccl import (
    absent,
    communicators,
    profiling,
    shapes_only,
    streams,
    transfers,
    works,
)
from harness.sim.nccl.operations import Operation
from harness.stand_ins import state

_CPU = torch._C.DispatchKey.CPU
_SPARSE = torch._C._dispatch_key_parse("SparsePrivateUse1")
_METHODS = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv")


class Launcher:
    """Every collective of a simulated rank comes through here, as a call of a ``c10d::`` op."""

    def __call__(self, name: str, redispatch: Any, keys: Any, /, *args: Any) -> Any:
        if absent.world.started:
            redispatch = absent.route(Operation(name, redispatch, args), redispatch)
        call = Operation(name, functools.partial(redispatch, keys), args)
        if not _is_simulated(name, keys):
            _refuse_cpu(call, keys)
            is_followed = state.is_on and keys.has(_CPU) and name != "monitored_barrier_"
            if is_followed and (work := shapes_only.on_gloo_group(call, CPU)) is not None:
                return call.result(args[0], work)
            return redispatch(keys, *args)
        if (communicator := communicators.of(call.group)) is None:
            return call.result(args[0], _on_other_backend(call))
        with profiling.as_nccl(call) if profiling.is_on() else contextlib.nullcontext():
            return call.result(args[0], communicator.launch(call))

    current_stream = staticmethod(machine.current_stream)
    finish_awaited_work = staticmethod(machine.finish_awaited_work)

    def is_captured(self, keys: Any) -> bool:
        """Whether a CUDA graph records the call, so that it communicates only at a replay."""
        if not (captures and _is_simulated("", keys)):
            return False
        return machine.current_stream(machine.current_index()) in captures

    def check(self, name: str, redispatch: Any, keys: Any, /, *args: Any) -> None:
        """Raise what the call would for its arguments, and launch nothing."""
        call = Operation(name, redispatch, args)
        if not _is_simulated(name, keys):
            _refuse_cpu(call, keys)
        elif communicator := communicators.of(call.group):
            communicator.check(call)


def _is_simulated(name: str, keys: Any) -> bool:
    is_on_device = keys.has(torch._C.DispatchKey.PrivateUse1) or keys.has(_SPARSE)
    return is_on_device and name != "monitored_barrier_"


def _refuse_cpu(call: Operation, keys: Any) -> None:
    if keys.has(_CPU) and CPU not in call.group._device_types:
        raise RuntimeError(
            f"No backend type associated with device type cpu: {call.name} got a CPU tensor, and "
            "this group is for accelerators only, like NCCL's. Move the tensor to this rank's "
            "device, or admit CPU tensors with backend='cpu:gloo,cuda:nccl'. "
            f"Called at {where()}."
        )


def _on_other_backend(call: Operation) -> dist.Work:
    """Launch on another backend, such as gloo, which takes any GPU's tensors by host copies."""
    tensors, device, request = call.outputs, call.tensors[0].device, streams.Request.of(call)
    if call.is_message and call.group._get_backend(tensors[0].device).name() == "gloo":
        raise RuntimeError(
            f"gloo cannot send or receive a tensor on {tensors[0].device}: it would take the GPU's "
            "address for the host's, and crash. Send a CPU tensor, or use an NCCL group. "
            f"Called at {where()}."
        )
    with machine.acting_as(None):
        if call.name == "allreduce_" and tensors[0].is_sparse:
            work = _reduce_sparse(call, tensors[0])
        else:
            call.convert_tensors(works.host_view)
            work = (state.is_on and shapes_only.on_gloo_group(call, device)) or call.on_gloo()
    if call.name != "barrier":  # in which gloo leaves the GPU alone, whatever its device
        own = streams.of(call.group, call.group)
        works.follow(work, works.Call([call], request, own, own.stream(device.index, None), None))
    return work


def _reduce_sparse(call: Operation, tensor: Tensor) -> dist.Work:
    """Reduce a copy before the call returns, since a sparse tensor has no host view."""
    options, copy = call.with_timeout(dist.AllreduceOptions()), tensor.detach().cpu()
    options.reduceOp = getattr(dist.ReduceOp, call.reduce_op)
    backend: Any = call.group._get_backend(tensor.device)
    backend.allreduce([copy], options).wait()
    with torch.no_grad():
        tensor.copy_(copy.to(tensor.device))
    return transfers.finished([tensor])


def _from_python(original: Any, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of a group's methods that launch. Its caller gets the work, and will wait for it."""
    with works.collecting() as launched:
        work = original(group, *args, **kwargs)
    if launched and isinstance(work, dist.Work):
        works.calls[work] = launched[-1][1]  # under verify=True it may be another work
        if torch._C._distributed_c10d._allow_inflight_collective_as_graph_input():
            works.leave_to_functional_wait((args, kwargs), launched)
    return work


def _collective(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    work = _from_python(original, *args, **kwargs)
    machine.raise_late_error()
    return work


def _barrier(original: Any, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
    """Name a device, or C++ would make an NCCL barrier's tensor on a real GPU."""
    if communicators.of(group) is None:
        return _collective(original, group, *args, **kwargs)
    given = next(iter((*args, *kwargs.values())), None)
    options = given if isinstance(given, dist.BarrierOptions) else dist.BarrierOptions()
    if isinstance(given, datetime.timedelta):
        options.timeout = given
    options.device = options.device or torch.device("cuda", machine.current_index())
    return _collective(original, group, options)


def _end_batch(original: Any, group: dist.ProcessGroup, device_type: torch.device) -> Any:
    """Launch a batch. It raises no late error, which the checks would take for a refusal."""
    if (communicator := communicators.of(group, device_type)) is None:
        return original(group, device_type)
    return _from_python(lambda _: communicator.end_batch(), group)


def _check_hook(original: Any, model: DistributedDataParallel, hook: Any) -> None:
    """Admit the bf16 hooks. torch knows them by name, and asks whether it was built for CUDA."""
    if getattr(hook, "__name__", "").startswith("bf16_compress"):
        hook = functools.update_wrapper(functools.partial(hook), hook)
        hook.__name__ = "compress_hook"
    original(model, hook)


def install() -> None:
    for name in dir(dist.ProcessGroup):
        if name.startswith(_METHODS):
            wrap(dist.ProcessGroup, name)(_collective)
    wrap(dist.ProcessGroup, "barrier")(_barrier)
    wrap(dist.ProcessGroup, "_end_coalescing")(_end_batch)
    wrap(DistributedDataParallel, "_check_comm_hook")(_check_hook)
