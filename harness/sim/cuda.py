"""Sending code that says "cuda", or just "sim", to the right sim device.

Tensors are redirected in the dispatcher, so it holds in every thread and in backward hooks.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d, remote_device
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel

from harness._compat.dispatcher import CPU_KEYS, op_named, register
from harness._util.patching import convert_argument, wrap
from harness.sim import generators, machine, module
from harness.sim.kernels import Kernel

# The factories with a CUDA kernel of their own. The rest are built from these.
_FACTORIES = (
    "aten::empty.memory_format",
    "aten::empty_strided",
    "aten::_efficientzerotensor",
    "aten::tril_indices",
    "aten::triu_indices",
)
# torch's own code asks these before it uses the real CUDA runtime, so it gets the real answer.
_PROBES = ("is_available", "is_initialized", "device_count")
_AUTOCAST_STATE = (
    "is_autocast_enabled",
    "set_autocast_enabled",
    "get_autocast_dtype",
    "set_autocast_dtype",
)


def _by_caller(real: Callable[..., Any], simulated: Callable[..., Any]) -> Callable[..., Any]:
    if machine.TYPE == "cuda":  # then torch, too, must take the simulator for CUDA
        return simulated

    def answer(*args: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (real if caller.partition(".")[0] == "torch" else simulated)(*args)

    return answer


def _to(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """torch would ask a device guard for the missing index, and sim's always says 0."""
    if args:
        args = (machine.resolve(args[0]), *args[1:])
    elif kwargs.get("device") is not None:
        kwargs["device"] = machine.resolve(kwargs["device"])
    return original.call_boxed(CPU_KEYS, tensor, *args, **kwargs)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    moved: Tensor = tensor.to(torch.device(machine.TYPE, machine.index_of(device)), **options)
    return moved


def _redirect_tensors() -> None:
    vars(torch.cuda)["_lazy_init"] = lambda: None
    torch._C._ensureCUDADeviceGuardSet()
    for name in _FACTORIES:
        register(name, "CUDA", Kernel(name))
    for name in ("aten::to.device", "aten::to.dtype_layout"):
        original = torch.library.get_kernel(op_named(name), "CPU")
        register(name, "CompositeImplicitAutograd", functools.partial(_to, original))
    Tensor.cuda = _cuda  # type: ignore[method-assign,assignment]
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
    defaults = tuple(map(generators.default_generator, range(machine.device_count())))
    vars(torch.cuda)["default_generators"] = vars(module)["default_generators"] = defaults
    for name in ("range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *args: 0)


def _redirect_autocast() -> None:
    convert_argument(torch.autocast, "__init__", "device_type", machine.rename)
    convert_argument(torch.amp.GradScaler, "__init__", "device", machine.rename)
    for decorator in ("custom_fwd", "custom_bwd"):
        convert_argument(torch.amp, decorator, "device_type", machine.rename)
    vars(torch)["get_autocast_gpu_dtype"] = lambda: torch.get_autocast_dtype(machine.TYPE)
    for name in _AUTOCAST_STATE:

        @wrap(torch, name, traceable=True)
        def state(original: Any, /, *args: Any) -> Any:
            # Without a device type these mean CUDA.
            if not (args and isinstance(args[0], str)):
                args = (machine.TYPE, *args)
            return original(machine.rename(args[0]), *args[1:])


def _redirect_distributed() -> None:
    vars(dist)["is_nccl_available"] = _by_caller(dist.is_nccl_available, module.is_available)
    convert_argument(DeviceMesh, "__init__", "device_type", machine.rename)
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
    _redirect_autocast()
    _redirect_distributed()
