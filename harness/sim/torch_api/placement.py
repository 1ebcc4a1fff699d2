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
from harness.sim.machine import CPU, machine
from harness.sim.ops.host_ops import is_watched
from harness.sim.ops.registration import kernel_for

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
    target = torch.device("cuda", machine.index_of(device))
    moved: Tensor = tensor.to(target, non_blocking=non_blocking, **options)
    return moved


def _new(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Make the tensor's device current. torch's C++ guard, which would, cannot change ours."""
    if tensor.device.type != "cuda":
        if is_watched(tensor):  # torch would take that dispatch key for its backend
            tensor = torch.empty(0, dtype=tensor.dtype, device=CPU)
        return original(tensor, *args, **kwargs)
    with machine.using(tensor.device.index):
        return original(tensor, *args, **kwargs)


def install() -> None:
    for name in ("new", "new_tensor"):
        wrap(Tensor, name, traceable=True)(_new)
    # The real CUDA type stays within reach: C++ names it by a constant, and a
    # torch.device made before the renaming still holds it.
    torch._C._ensureCUDADeviceGuardSet()
    for name in _FACTORIES:
        register(name, "CUDA", kernel_for(name))
    for name in ("aten::to.device", "aten::to.dtype_layout"):
        original = torch.library.get_kernel(op_named(name), "CPU")
        register(name, "CompositeImplicitAutograd", functools.partial(_to, original))
    Tensor.cuda = _cuda  # type: ignore[method-assign,assignment]
