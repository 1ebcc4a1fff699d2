"""Sim memory: a storage that says it is on ``sim:<index>``, and points into a CPU storage.

So addresses, sizes and aliasing are all true, and C++ that reads the memory finds the values.
Ops run on host views, which are CPU tensors over the same bytes.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from harness._compat.dispatcher import native
from harness._util import callers
from harness.sim import machine, pending
from harness.sim.machine import CPU
from harness.sim.pointers import point_at, repoint
from harness.sim.races import frees, tracking
from harness.sim.races.buffers import Buffer
from harness.sim.races.clocks import Op
from harness.sim.races.regions import View
from harness.sim.usage import Block, Usage, by_device

_alias = native("aten::alias")
set_storage = native("aten::set_.source_Storage_storage_offset")


observers: list[Callable[[Tensor], None]] = []  # told of each tensor on new memory, in its thread


class Backing(Block):
    """What a sim storage keeps alive: its host storage, and its share of the device's usage."""

    __slots__ = ("base", "buffer", "host", "place")

    def __init__(
        self, base: Tensor, host: UntypedStorage, usage: Usage, site: callers.Site
    ) -> None:
        self.base = base  # some CPU tensor on the host storage, to take views of
        self.host = host
        self.place: View | None = None  # of the base, while that can stand for a view like it
        self.buffer: Buffer | None = None  # in the model of streams
        super().__init__(usage, host.nbytes(), site)

    def __del__(self) -> None:
        self.count(0)
        if (buffer := self.buffer) is not None and buffer.only is None:
            frees.drop(buffer, sys._getframe().f_back)


def backing_of(storage: Any) -> Backing:
    try:
        backing: Backing = storage.backing
    except AttributeError:  # C++ made it with from_blob, over memory that is counted already
        host = point_at(storage.data_ptr(), CPU, storage.nbytes())
        backing = Backing(_tensor_over(host, torch.uint8), host, Usage(), None)
    return backing


def view_of(tensor: Tensor) -> View:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def touches_of(tensor: Tensor, is_write: bool) -> list[tracking.Touch]:
    parts = [tensor] if tensor.layout is torch.strided else [tensor._indices(), tensor._values()]
    return [(backing_of(part.untyped_storage()), view_of(part), is_write) for part in parts]


def host_view(tensor: Tensor) -> Tensor:
    return view_on_host(tensor, backing_of(tensor.untyped_storage()), view_of(tensor), True)


def view_on_host(tensor: Tensor, backing: Backing, place: View, may_change: bool) -> Tensor:
    if machine.is_forked:
        machine.refuse_if_forked()
    base, has_bits = backing.base, tensor.is_conj() or tensor.is_neg()
    if not (may_change or has_bits or pending.overdue) and place == backing.place:
        return base
    sizes, strides, offset, dtype = place
    if base.dtype is not dtype:
        base = _tensor_over(backing.host, dtype)
    try:
        view = base.as_strided(sizes, strides, offset)
    except RuntimeError as error:
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} on {tensor.device} was used, but its storage "
            f"has only {backing.host.nbytes()} bytes. It was freed, as FSDP does when it reshards."
        ) from error
    if pending.overdue:
        pending.end_overdue(view, may_change)
    return _with_bits_of(tensor, view) if has_bits else view


def to_sim(
    host: Tensor, device: torch.device, op: Op | None = None, is_written: bool = True
) -> Tensor:
    """The sim tensor over ``host``'s bytes. Unless they are sim memory already, they become so.

    ``op`` has then allocated them, and has filled them if they are ``is_written``.
    """
    host_storage: Any = host.untyped_storage()
    owner = getattr(host_storage, "sim_storage", None)
    storage = None if owner is None else owner()
    sizes, strides, offset, dtype = place = view_of(host)
    has_bits = host.is_conj() or host.is_neg()
    if is_new := storage is None:
        if machine.is_forked:
            machine.refuse_if_forked()
        base = _tensor_over(host_storage, dtype) if has_bits else host
        storage = point_at(host_storage.data_ptr(), device, nbytes := host_storage.nbytes())
        site = callers.user_site() if op is None else op.site
        storage.backing = backing = Backing(base, host_storage, by_device[device.index], site)
        if not has_bits:
            backing.place = place
        if op is not None:
            if op.timeline.freed_early and nbytes:
                frees.reuse(op)
            backing.buffer = Buffer(op, is_written)
        host_storage.sim_storage = weakref.ref(storage)
    tensor: Tensor = _alias(_template(device, dtype, torch.is_inference_mode_enabled()))
    set_storage(tensor, storage, offset, sizes, strides)
    if is_new and observers:
        for observer in tuple(observers):
            observer(tensor)
    return _with_bits_of(host, tensor) if has_bits else tensor


def follow_host(tensor: Tensor, host: Tensor, op: Op | None) -> None:
    """An op that wrote to ``host`` may have resized it, as ``out=`` does."""
    if host.shape != tensor.shape or host.stride() != tensor.stride():
        storage = tensor.untyped_storage()
        _follow_host_storage(storage, kept=0)
        set_storage(tensor, storage, host.storage_offset(), host.shape, host.stride())
        if op is not None:
            tracking.touch(backing_of(storage), view_of(tensor), True, op)


def resize(storage: UntypedStorage, nbytes: int) -> None:
    backing = backing_of(storage)
    host, kept = backing.host, backing.host.nbytes()
    if nbytes > kept:
        backing.usage.admit(nbytes)  # CUDA copies from the old block, so both must fit
    backing.place = None
    host.resize_(nbytes)
    if nbytes > kept:
        _tensor_over(host, torch.uint8)[kept:].fill_(0xFF)  # NaN in every float format
    _follow_host_storage(storage, min(kept, nbytes))


def new_storage(nbytes: int, device: torch.device) -> UntypedStorage:
    by_device[device.index].admit(nbytes)
    op = tracking.launch("UntypedStorage", device.index, (), ticks=0) if tracking.is_on else None
    host = torch.full((nbytes,), 0xFF, dtype=torch.uint8, device=CPU)
    return to_sim(host, device, op, is_written=False).untyped_storage()


def poison(host: Tensor) -> Tensor:
    """Fill new memory, so that code which reads it cannot pass by luck."""
    whole = _tensor_over(host.untyped_storage(), host.dtype)
    if host.dtype is torch.bool:
        whole.fill_(True)
    elif host.dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        whole.fill_(torch.iinfo(host.dtype).max)  # as an index, -1 would be valid
    else:
        whole.view(torch.uint8).fill_(0xFF)
    return host


def holds_poison(tensor: Tensor) -> bool:
    """New memory is a NaN with every bit set, which arithmetic passes on but never makes."""
    bits = {torch.float32: torch.int32, torch.float64: torch.int64}.get(tensor.dtype)
    if bits is None or tensor.layout is not torch.strided:
        return False
    return bool((tensor.resolve_neg().view(bits) == -1).any())


def _follow_host_storage(storage: Any, kept: int) -> None:
    __tracebackhide__ = True
    backing = backing_of(storage)
    host = backing.host
    if (host.data_ptr(), host.nbytes()) != (storage.data_ptr(), storage.nbytes()):
        backing.place = None
        repoint(storage, host.data_ptr(), host.nbytes())
        try:
            if host.nbytes() > backing.nbytes:  # an op's out= has not been through resize
                backing.usage.admit(host.nbytes())
        finally:
            backing.count(host.nbytes())
        frees.reallocate(backing, storage.device.index, kept)


def _tensor_over(host: UntypedStorage, dtype: torch.dtype) -> Tensor:
    tensor: Tensor = _alias(_template(CPU, dtype, False))
    set_storage(tensor, host, 0, (host.nbytes() // dtype.itemsize,), (1,))
    return tensor


def _with_bits_of(source: Tensor, target: Tensor) -> Tensor:
    if source.is_conj():
        torch._C._set_conj(target, True)
    if source.is_neg():
        torch._C._set_neg(target, True)
    return target


class Shell(Tensor):
    """The one way for Python to get a tensor on a chosen index of a device with no allocator."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


@functools.cache
def _template(device: torch.device, dtype: torch.dtype, inference: bool) -> Tensor:
    """An empty plain tensor, whose aliases get a storage each."""
    with torch.inference_mode(inference):
        # The native alias keeps the device and drops the subclass.
        template: Tensor = _alias(
            Tensor._make_wrapper_subclass(Shell, (0,), dtype=dtype, device=device)
        )
    return template
