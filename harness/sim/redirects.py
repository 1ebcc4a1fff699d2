"""Under the name sim, sending code that says "cuda" to the simulator. simcuda needs none of it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d, remote_device
from torch.distributed.device_mesh import DeviceMesh

from harness._util.patching import convert_argument, wrap
from harness.sim import generators, machine, memory, module

# torch's own code asks these before it uses the real CUDA runtime, so it gets the real answer.
_PROBES = ("is_available", "is_initialized", "device_count")


def _by_caller(real: Callable[..., Any], simulated: Callable[..., Any]) -> Callable[..., Any]:
    def answer(*args: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (real if caller.partition(".")[0] == "torch" else simulated)(*args)

    return answer


def _redirect_tensors() -> None:
    really_is_cuda = torch._C.TensorBase.is_cuda.__get__  # type: ignore[attr-defined]
    is_cuda = _by_caller(really_is_cuda, lambda tensor: tensor.device.type == machine.TYPE)
    Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]


def _redirect_module() -> None:
    for name in module.__all__:
        simulated = getattr(module, name)
        if name in _PROBES:
            simulated = _by_caller(getattr(torch.cuda, name), simulated)
        for owner in (torch.cuda, torch.cuda.random, torch.cuda.memory, torch.cuda.streams):
            if hasattr(owner, name):
                setattr(owner, name, simulated)
    vars(module)["default_generators"] = generators.default_generators()
    vars(torch.cuda)["_lazy_call"] = lambda call, **_: call()
    for owner in (torch.cuda, torch.cuda.memory):
        vars(owner)["_lazy_init"] = lambda: None
        convert_argument(owner, "_get_device_index", "device", _as_cuda)


def _as_cuda(device: Any) -> Any:
    """For the functions of torch.cuda that stay torch's own."""
    if isinstance(device, module.device):
        return device.idx
    if isinstance(device, str | torch.device) and torch.device(device).type == machine.TYPE:
        return machine.index_of(device)
    return device


def _restore(storage: Any, location: str) -> Any:
    if location.partition(":")[0] not in (machine.TYPE, "cuda"):
        return None
    target = machine.resolve(torch.device(location))
    return memory.new_storage(storage.nbytes(), target).copy_(storage)


def _redirect_loading() -> None:
    @wrap(torch.serialization, "_get_restore_location")
    def restore_location(original: Any, map_location: Any) -> Any:
        if isinstance(map_location, dict):  # what was saved from "cuda:0" is tagged "sim:0"
            map_location = map_location | {machine.rename(k): v for k, v in map_location.items()}
        return original(map_location)

    # Ahead of torch's own handler for "cuda", which has priority 20.
    torch.serialization.register_package(11, lambda storage: None, _restore)


def _redirect_autocast() -> None:
    convert_argument(torch.autocast, "__init__", "device_type", machine.rename)
    convert_argument(torch.amp.GradScaler, "__init__", "device", machine.rename)
    for decorator in ("custom_fwd", "custom_bwd"):
        convert_argument(torch.amp, decorator, "device_type", machine.rename)


def _redirect_distributed() -> None:
    vars(dist)["is_nccl_available"] = _by_caller(dist.is_nccl_available, module.is_available)
    convert_argument(DeviceMesh, "__init__", "device_type", machine.rename)
    from torch.distributed.fsdp import FullyShardedDataParallel  # too slow for simcuda's start

    convert_argument(FullyShardedDataParallel, "__init__", "device_id", machine.rename)
    for owner in (dist, distributed_c10d):
        # A bound device makes meshes split NCCL communicators, which gloo does not have.
        convert_argument(owner, "init_process_group", "device_id", lambda device: None)
        convert_argument(owner, "new_group", "device_id", lambda device: None)

    @wrap(remote_device._remote_device, "__init__")
    def placement(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self._device = machine.rename(self._device)

    def unpickle_placement(self: Any, state: dict[str, Any]) -> None:
        vars(self).update(state, _device=machine.rename(state["_device"]))

    remote_device._remote_device.__setstate__ = unpickle_placement  # type: ignore[attr-defined]


def install() -> None:
    _redirect_tensors()
    _redirect_module()
    _redirect_loading()
    _redirect_autocast()
    _redirect_distributed()
