"""Collectives on sim. gloo moves the bytes, and a group is as strict about devices as NCCL."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.distributed._shard.sharded_tensor import ShardedTensor

from harness._util.patching import wrap
from harness.sim import machine, memory, reductions
from harness.sim.machine import CPU

# NCCL counts only the elements of these two buffers, where gloo insists on one shape.
_FLAT_OPS = ("_allgather_base_", "_reduce_scatter_base_")
_TAGGED_OPS = ("send", "recv_", "recv_any_source_")  # NCCL ignores the tag, their last argument
_SPARSE_SIM = torch._C._dispatch_key_parse("SparsePrivateUse1")


def _map_tensors(convert: Any, value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(convert, each) for each in value])
    return value


def is_sim_only(group: Any) -> bool:
    return isinstance(group, dist.ProcessGroup) and CPU not in group._device_types


def launch(name: str, redispatch: Any, keys: Any, /, *args: Any) -> Any:
    """Hand the ``c10d::`` op ``name`` to the group's backend for sim, with host views.

    ``redispatch`` releases the GIL, which gloo's threads need while they hold its locks.
    """
    __tracebackhide__ = True
    own = machine.own_device()
    originals: dict[int, Tensor] = {}

    def lower(tensor: Tensor) -> Tensor:
        # A barrier's tensor is torch's own, and holds nothing.
        if tensor.device != own and "barrier" not in name:
            raise RuntimeError(
                f"{name} got a tensor on {tensor.device}, but this rank's device is {own}. NCCL "
                f"would refuse it or hang. Called at {machine.where()}."
            )
        if tensor.layout is not torch.strided:
            raise RuntimeError(f"{name}: tensors must be dense, as on NCCL.")
        host = memory.host_view(tensor)
        if name in _FLAT_OPS and args[0].is_contiguous() and args[1].is_contiguous():
            host = host.view(-1)
        if host.is_floating_point() and host.itemsize == 1 and "reduce" not in name:
            host = host.view(torch.uint8)  # gloo lacks float8, and need only copy it
        originals[id(host)] = tensor
        return host

    if keys.has(torch._C.DispatchKey.PrivateUse1) or keys.has(_SPARSE_SIM):
        if name in _TAGGED_OPS:
            args = (*args[:-1], 0)
        on_gloo, lowered = functools.partial(redispatch, keys), _map_tensors(lower, list(args))
        is_reduction = "reduce" in name and originals
        result = reductions.launch(name, on_gloo, lowered) if is_reduction else on_gloo(*lowered)
        return _map_tensors(lambda host: originals[id(host)], result)
    group = next(each for each in args if isinstance(each, torch.ScriptObject))
    if keys.has(torch._C.DispatchKey.CPU) and is_sim_only(dist.ProcessGroup.unbox(group)):
        raise RuntimeError(
            f"No backend type associated with device type cpu: {name} got a CPU tensor, and this "
            "group is for accelerators only, like NCCL's. Move the tensor to this rank's device, "
            "or admit CPU tensors with backend='cpu:gloo,cuda:nccl'. "
            f"Called at {machine.where()}."
        )
    return redispatch(keys, *args)


def _back_to_sim(host: Tensor) -> Tensor:
    host = reductions.stands_for(host)
    if hasattr(host.untyped_storage(), "sim_storage"):
        return memory.to_sim(host, machine.own_device())
    return host


def _install_results() -> None:
    """gloo knows only the host views, so what a work hands back must be mapped."""

    @wrap(dist.Work, "result")
    def result(original: Any, work: dist.Work) -> Any:
        return _map_tensors(_back_to_sim, original(work))

    @wrap(dist.Work, "get_future")
    def get_future(original: Any, work: dist.Work) -> Any:
        return original(work).then(lambda done: _map_tensors(_back_to_sim, done.value()))


def _install_groups() -> None:
    def barrier(
        original: Any,
        group: Any = None,
        async_op: bool = False,
        device_ids: Any = None,
        **rest: Any,
    ) -> Any:
        """Name the device, as a bound NCCL group would, or torch warns that it is guessing."""
        if is_sim_only(group or dist.group.WORLD):
            device_ids = device_ids or [machine.own_device().index]
        return original(group, async_op, device_ids, **rest)

    for owner in (dist, c10d):
        wrap(owner, "barrier")(barrier)

    @wrap(ShardedTensor, "_get_preferred_device")
    def preferred_device(original: Any, tensor: ShardedTensor) -> Any:
        return machine.own_device() if is_sim_only(tensor._process_group) else original(tensor)


def install() -> None:
    _install_results()
    _install_groups()
