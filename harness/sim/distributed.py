"""Collectives on simulated devices. Each goes to its group's backend, with host views."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from harness._util.patching import wrap
from harness.sim import communicators, machine, membership, profiling, reductions, works
from harness.sim.machine import CPU
from harness.sim.operations import MESSAGES, Operation
from harness.sim.races import collectives, tracking

NCCL_VERSION = (2, 27, 5)
_SPARSE = torch._C._dispatch_key_parse("SparsePrivateUse1")


def is_sim_only(group: Any) -> bool:
    return isinstance(group, dist.ProcessGroup) and CPU not in group._device_types


class Launcher:
    """Every collective of a simulated rank comes through here, as a call of a ``c10d::`` op."""

    def __call__(self, name: str, redispatch: Any, keys: Any, /, *args: Any) -> Any:
        __tracebackhide__ = True
        call = Operation(name, functools.partial(redispatch, keys), args)
        if profiling.is_on() and _is_simulated(name, keys) and _is_nccl(call.group):
            with profiling.as_nccl(call):
                return self._launch(call, redispatch, keys, args)
        return self._launch(call, redispatch, keys, args)

    def _launch(self, call: Operation, redispatch: Any, keys: Any, args: tuple[Any, ...]) -> Any:
        __tracebackhide__ = True
        if not _is_simulated(call.name, keys):
            _refuse_cpu(call, keys)
            return redispatch(keys, *args)
        communicator = communicators.of(call.group)
        request = collectives.request_for(call)
        device = call.tensors[0].device
        with tracking.acting_as(None):  # how the bytes are moved is none of the program's doing
            work = _on_other_backend(call) if communicator is None else communicator.launch(call)
        if communicator is not None and communicator.is_strict:
            works.of_nccl.add(work)
        if request is not None:
            collectives.launched(request, call, communicator, device)
        return call.result(args[0], work)

    def check(self, name: str, redispatch: Any, keys: Any, /, *args: Any) -> None:
        """Raise what the call would for its arguments, and launch nothing."""
        __tracebackhide__ = True
        call = Operation(name, redispatch, args)
        if not _is_simulated(name, keys):
            _refuse_cpu(call, keys)
        elif communicator := communicators.of(call.group):
            communicator.check(call)


launch = Launcher()


def _is_simulated(name: str, keys: Any) -> bool:
    is_on_device = keys.has(torch._C.DispatchKey.PrivateUse1) or keys.has(_SPARSE)
    return is_on_device and name != "monitored_barrier_"


def _is_nccl(group: dist.ProcessGroup) -> bool:
    return (communicator := communicators.of(group)) is not None and communicator.is_strict


def _refuse_cpu(call: Operation, keys: Any) -> None:
    __tracebackhide__ = True
    if keys.has(torch._C.DispatchKey.CPU) and is_sim_only(call.group):
        raise RuntimeError(
            f"No backend type associated with device type cpu: {call.name} got a CPU tensor, and "
            "this group is for accelerators only, like NCCL's. Move the tensor to this rank's "
            "device, or admit CPU tensors with backend='cpu:gloo,cuda:nccl'. "
            f"Called at {machine.where()}."
        )


def _on_other_backend(call: Operation) -> dist.Work:
    """Such as gloo under its own name, which takes tensors on any GPU through host copies."""
    __tracebackhide__ = True
    tensors = call.outputs
    if call.name in MESSAGES and call.group._get_backend(tensors[0].device).name() == "gloo":
        raise RuntimeError(
            f"gloo cannot send or receive a tensor on {tensors[0].device}: it would take the GPU's "
            "address for the host's, and crash. Send a CPU tensor, or use an NCCL group. "
            f"Called at {machine.where()}."
        )
    if call.name == "allreduce_" and tensors[0].is_sparse:
        return _reduce_sparse(call, tensors[0])
    call.convert_tensors(works.host_view)
    return call.on_gloo()


def _reduce_sparse(call: Operation, tensor: Tensor) -> dist.Work:
    """A sparse tensor has no host view, so a copy is reduced before the call returns."""
    __tracebackhide__ = True
    options, copy = call.with_timeout(dist.AllreduceOptions()), tensor.detach().cpu()
    options.reduceOp = getattr(dist.ReduceOp, call.reduce_op)
    backend: Any = call.group._get_backend(tensor.device)
    backend.allreduce([copy], options).wait()
    with torch.no_grad():
        tensor.copy_(copy.to(tensor.device))
    return works.finished([tensor])


def _admit_bf16_hooks() -> None:
    @wrap(DistributedDataParallel, "_check_comm_hook")
    def check_hook(original: Any, model: DistributedDataParallel, hook: Any) -> None:
        """torch knows these hooks by name, and then asks whether it was built for CUDA."""
        __tracebackhide__ = True
        if getattr(hook, "__name__", "").startswith("bf16_compress"):
            hook = functools.update_wrapper(functools.partial(hook), hook)
            hook.__name__ = "compress_hook"
        original(model, hook)


def install() -> None:
    for part in (works, reductions, membership, communicators):
        part.install()
    _admit_bf16_hooks()
    vars(torch.cuda.nccl)["version"] = lambda: NCCL_VERSION
