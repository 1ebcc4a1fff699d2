"""Giving torch's dispatcher a kernel for every op on a simulated device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import has_kernel, library, native, op_names, register
from harness.sim.machine import limits, machine
from harness.sim.memory import storages
from harness.sim.ops import halves, schemas, sparse
from harness.sim.ops.kernel import Kernel

_EXPLICIT = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_TORCHS_OWN = ("aten::", "prims::", "c10d::", "_c10d_functional", "fsdp::", "inductor::")
_COMMON_VIEWS = ("aten::as_strided", "aten::view", "aten::_reshape_alias")  # spared the fallback


@functools.cache
def kernel_for(name: str) -> Callable[..., Any]:
    if name == "aten::_efficientzerotensor":  # whose CPU result has no memory to point at
        return Kernel(name, torch.ops.aten.zeros.default)
    return native(name) if schemas.reads_no_data(name) else Kernel(name)


def supply(stand_ins: dict[str, Callable[..., Any]]) -> None:
    """Give the device these aten ops, as functions of CPU tensors. Older torches lack a few."""
    for name, compute in stand_ins.items():
        if torch._C._dispatch_has_kernel(name := f"aten::{name}"):
            register(name, "PrivateUse1", Kernel(name, compute))


def _fallback(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = op.name()
    if not name.startswith(_TORCHS_OWN) and has_kernel(name, "CPU"):
        limits.warn_unchecked(
            f"the CUDA kernel of {name}",
            "The CPU's ran instead" if has_kernel(name, "CUDA") else "None is registered here",
        )
    return kernel_for(name)(*args, **kwargs)


def _resize(tensor: Tensor, size: list[int], **options: Any) -> Tensor:
    shaped = torch.empty(size, device="meta", **options)
    if tuple(size) != tensor.shape or options.get("memory_format") is not None:
        return _set(
            tensor, tensor.untyped_storage(), tensor.storage_offset(), size, shaped.stride()
        )
    return tensor


def _set(tensor: Tensor, storage: Any, offset: Any, size: Any, stride: Any = ()) -> Tensor:
    stride = stride or torch.empty(size, device="meta").stride()
    if storage.device == tensor.device and 0 not in size:
        last = offset + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
        if (needed := (last + 1) * tensor.element_size()) > storage.nbytes():
            storages.resize(storage, needed, "empty")
    storages.set_storage(tensor, storage, offset, size, stride)
    return tensor


_BY_HAND: dict[str, Callable[..., Any]] = {
    "aten::resize_": _resize,
    "aten::set_": lambda t: _set(t, storages.new_storage(0, t.device), 0, [0]),
    "aten::set_.source_Storage": lambda t, s: _set(t, s, 0, [s.nbytes() // t.element_size()]),
    "aten::set_.source_Storage_storage_offset": _set,
    "aten::set_.source_Tensor": lambda t, other: _set(
        t, other.untyped_storage(), other.storage_offset(), other.shape, other.stride()
    ),
    "aten::record_stream": lambda tensor, on: storages.record_stream(
        tensor, machine.devices[on.device_index].stream(on.stream_id)
    ),
    "aten::_lazy_clone": torch.clone,  # copy-on-write would move the memory from under us
}


def _computes_by_itself(name: str) -> bool:
    """Whether torch has a kernel that would build the op from others, bypassing the fallback.

    That takes several trips through Python, and can round differently from the CPU.
    """
    if not any(has_kernel(name, key) for key in _EXPLICIT):
        return False
    packet, _, overload = name.partition(".")
    if packet.removeprefix("aten::") in schemas.METADATA_OPS:
        return False
    returns = torch._C._get_schema(packet, overload).returns
    if any(each.alias_info for each in returns):  # the tags are slow to fetch for every op
        return isinstance(kernel_for(name), Kernel)
    return True


def install() -> None:
    library("_").fallback(_fallback, "PrivateUse1")
    for name in op_names("aten"):
        if name in _BY_HAND:
            register(name, "PrivateUse1", _BY_HAND[name])
        elif name in _COMMON_VIEWS:
            register(name, "PrivateUse1", native(name))
        elif _computes_by_itself(name):
            register(name, "PrivateUse1", Kernel(name).__call__)  # quicker than an object's call
        if has_kernel(name, "SparseCPU"):
            register(name, "SparsePrivateUse1", sparse.structural(name) or Kernel(name))
    supply(halves.stand_ins())
