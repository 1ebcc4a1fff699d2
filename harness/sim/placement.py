"""Putting a new tensor on the right simulated device, however the device was named.

torch's C++ believes that a Python backend has the one device 0, so a name without an index is
resolved here. It is done in the dispatcher, so it holds in every thread and in backward hooks.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import CPU_KEYS, op_named, register
from harness._util.patching import wrap
from harness.sim import machine
from harness.sim.kernels import Kernel

# The factories with a CUDA kernel of their own. The rest are built from these.
_FACTORIES = (
    "aten::empty.memory_format",
    "aten::empty_strided",
    "aten::_efficientzerotensor",
    "aten::tril_indices",
    "aten::triu_indices",
)


def _to(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (machine.resolve(args[0]), *args[1:])
    elif kwargs.get("device") is not None:
        kwargs["device"] = machine.resolve(kwargs["device"])
    return original.call_boxed(CPU_KEYS, tensor, *args, **kwargs)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    target = torch.device(machine.TYPE, machine.index_of(device))
    moved: Tensor = tensor.to(target, non_blocking=non_blocking, **options)
    return moved


def _new(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """torch picks the tensor's device with a C++ guard, which cannot change ours."""
    if tensor.device.type != machine.TYPE:
        return original(tensor, *args, **kwargs)
    with machine.using(tensor.device.index):
        return original(tensor, *args, **kwargs)


def install() -> None:
    for name in ("new", "new_tensor"):
        wrap(Tensor, name, traceable=True)(_new)
    # The real CUDA type stays within reach on simcuda too: C++ names it by a constant, and a
    # torch.device made before the renaming still holds it.
    torch._C._ensureCUDADeviceGuardSet()
    for name in _FACTORIES:
        register(name, "CUDA", Kernel(name))
    for name in ("aten::to.device", "aten::to.dtype_layout"):
        original = torch.library.get_kernel(op_named(name), "CPU")
        register(name, "CompositeImplicitAutograd", functools.partial(_to, original))
    Tensor.cuda = _cuda  # type: ignore[method-assign,assignment]
