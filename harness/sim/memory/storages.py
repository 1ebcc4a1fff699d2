"""Device memory: a storage that says it is on ``cuda:<index>``, and points into a CPU storage.

So addresses, sizes and aliasing are all true, and C++ that reads the memory finds the values.
Ops run on host views, which are CPU tensors over the same bytes.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from harness._compat.dispatcher import native
from harness._compat.pointers import point_at, repoint
from harness._util import callers, host_memory
from harness._util.regions import View, bytes_up_to
from harness.sim.machine import CPU, machine
from harness.sim.machine.clocks import Launch, Stream
from harness.sim.machine.observers import Touch
from harness.sim.machine.pending import pending
from harness.sim.memory import values
from harness.sim.memory.blocks import Block
from harness.sim.memory.breakdown import ACTIVATIONS, OTHER, PARAMETERS
from harness.sim.memory.usage import Usage, by_device
from harness.stand_ins import state

_alias = native("aten::alias")
set_storage = native("aten::set_.source_Storage_storage_offset")
_driver, _observers = machine.driver, machine.observers
# A block's role until a survey finds a better one. FSDP resizes the storages of its parameters.
_FACTORIES = "empty empty_strided zeros ones full rand randn randint arange UntypedStorage"
_ROLES = {**dict.fromkeys(_FACTORIES.split(), OTHER), "resize_": PARAMETERS}
usual_role = [ACTIVATIONS]  # of what other ops make


def end_step() -> None:
    usual_role[0] = ACTIVATIONS


class Backing:
    """What a device's storage keeps alive: its host storage, and its block of the device."""

    host: UntypedStorage
    base: Tensor  # the host's tensor that it was made for
    place: View | None = None  # of the base, while that can stand for a view like it
    history: Any = None  # an observer's own record of it
    block: Block | None = None
    _other_streams: frozenset[Stream] = frozenset()  # for which its block must wait once freed

    def __init__(self, usage: Usage | None, made_at: callers.Site, layout: View) -> None:
        """Make one with no block. It has no ``usage`` if its memory is counted elsewhere."""
        self.usage, self.made_at, self.layout, self.nbytes = usage, made_at, layout, 0

    def allocate(self, nbytes: int, op: str, stream: Stream | None = None) -> None:
        """Get a block for that op, and only then let go of the old one, as CUDA does."""
        old, block = self.block, None
        if nbytes and (usage := self.usage) is not None:
            stream = stream or machine.current_stream(usage.index)
            role = _ROLES.get(op) or usual_role[0]
            block = usage.allocate(nbytes, stream, self.made_at, self.layout, role)
        self.block, self.nbytes = block, nbytes
        if old is not None and self.usage is not None:
            self.usage.free(old, self._other_streams)
            self._other_streams = frozenset()
        if nbytes > values.FLOAT_LIMIT and not state.is_on:
            host_memory.require(nbytes)

    def record_stream(self, stream: Stream) -> None:
        if self.block is not None and stream is not self.block.segment.pool.stream:
            self._other_streams |= {stream}

    def label(self, role: str, *, in_place_of: tuple[str, ...] | None = None) -> None:
        if self.block is not None and (in_place_of is None or self.block.role in in_place_of):
            self.block.role = role

    def __del__(self) -> None:
        if self.block is not None:
            self.usage.free(self.block, self._other_streams)  # type: ignore[union-attr]
        for tell in _observers.freed:
            tell(self)


def backing_of(storage: Any) -> Backing:
    try:
        backing: Backing = storage.backing
    except AttributeError:  # C++ made it with from_blob, over memory that is counted already
        host = point_at(storage.data_ptr(), CPU, storage.nbytes())
        host.was_pending = True  # for all we know
        backing = Backing(None, None, ((host.nbytes(),), (1,), 0, torch.uint8))
        backing.host, backing.base = host, _tensor_over(host, torch.uint8)
        backing.nbytes = host.nbytes()
    return backing


def view_of(tensor: Tensor) -> View:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def touches_of(tensor: Tensor, is_write: bool) -> list[Touch]:
    parts = [tensor] if tensor.layout is torch.strided else [tensor._indices(), tensor._values()]
    return [(backing_of(part.untyped_storage()), view_of(part), is_write) for part in parts]


def record_stream(tensor: Tensor, stream: Stream) -> None:
    for backing, _, _ in touches_of(tensor, False):
        backing.record_stream(stream)
        _observers.tell("stream_recorded", backing, stream)


def host_view(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over its bytes, once no pending work is to use them."""
    finish_work_on(tensor.untyped_storage())
    return pending_host_view(tensor)


def pending_host_view(tensor: Tensor) -> Tensor:
    return view_on_host(tensor, backing_of(tensor.untyped_storage()), view_of(tensor), True)


def finish_work_on(storage: Any) -> None:
    if pending.tasks:
        whole = backing_of(storage), bytes_up_to(storage.nbytes()), True
        pending.finish(pending.before([whole]))


def view_on_host(
    tensor: Tensor, backing: Backing, place: View, is_write: bool, keeps_shape: bool = False
) -> Tensor:
    if _driver.is_forked:
        _driver.refuse_if_forked()
    base, has_bits = backing.base, tensor.is_conj() or tensor.is_neg()
    if (
        (keeps_shape or not is_write)
        and place == backing.place
        and not (has_bits or _observers.using)
    ):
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
    for tell in _observers.using:
        tell(view, is_write)
    return _with_bits_of(tensor, view) if has_bits else view


def to_device(
    host: Tensor,
    device: torch.device,
    launch: Launch | None = None,
    is_written: bool = True,
    planned: list[Backing] | None = None,
) -> Tensor:
    """The device's tensor over ``host``'s bytes, which become its memory unless they are already.

    ``launch`` has then allocated them, perhaps as the first of the ``planned`` blocks, and has
    filled them if they are ``is_written``.
    """
    host_storage: Any = host.untyped_storage()
    owner = getattr(host_storage, "device_storage", None)
    storage = None if owner is None else owner()
    sizes, strides, offset, dtype = host.shape, host.stride(), host.storage_offset(), host.dtype
    has_bits = host.is_conj() or host.is_neg()
    if is_new := storage is None:
        if _driver.is_forked:
            _driver.refuse_if_forked()
        nbytes = host_storage.nbytes()
        if planned and nbytes and planned[0].nbytes != nbytes:  # the CPU's layout is not the plan's
            planned.clear()
        place = sizes, strides, offset, dtype
        if planned and nbytes:
            backing = planned.pop(0)
        elif launch is None:
            backing = Backing(by_device[device.index], callers.user_site(), place)
            backing.allocate(nbytes, "")
        else:
            backing = Backing(by_device[device.index], launch.site, place)
            backing.allocate(nbytes, launch.name, launch.stream)
        backing.host = host_storage
        if has_bits:
            backing.base = _tensor_over(host_storage, dtype)
        else:
            backing.base, backing.place = host, place
        storage = point_at(host_storage.data_ptr(), device, nbytes)
        storage.backing, host_storage.device_storage = backing, weakref.ref(storage)
        for tell in _observers.allocated:
            tell(backing, launch, is_written)
    tensor: Tensor = _template(device, dtype, torch.is_inference_mode_enabled()).data
    set_storage(tensor, storage, offset, sizes, strides)
    if is_new:
        for tell in _observers.created:
            tell(tensor)
    return _with_bits_of(host, tensor) if has_bits else tensor


def uncounted(host: Tensor, device: torch.device) -> Tensor:
    """Make a device's tensor over ``host``'s bytes, unknown to the allocator and the checks."""
    backing = Backing(None, None, view := view_of(host))
    backing.host, backing.base = (
        host.untyped_storage(),
        _tensor_over(host.untyped_storage(), host.dtype),
    )
    backing.nbytes = backing.host.nbytes()
    storage = point_at(backing.host.data_ptr(), device, backing.nbytes)
    storage.backing, tensor = backing, _template(device, host.dtype, False).data
    set_storage(tensor, storage, view[2], view[0], view[1])
    return _with_bits_of(host, tensor)


def follow_host(tensor: Tensor, host: Tensor, launch: Launch | None) -> None:
    """Give ``tensor`` the size that an op has given its host view, as ``out=`` may."""
    if host.shape != tensor.shape or host.stride() != tensor.stride():
        storage = tensor.untyped_storage()
        backing = backing_of(storage)
        try:
            if backing.host.nbytes() != backing.nbytes:
                backing.allocate(backing.host.nbytes(), "" if launch is None else launch.name)
        finally:
            _follow_host_storage(storage, kept=0)
        set_storage(tensor, storage, host.storage_offset(), host.shape, host.stride())
        if launch is not None:
            machine.launch(launch.stream, launch.name, touches_of(tensor, True))


def resize(storage: UntypedStorage, nbytes: int, op: str = "resize_") -> None:
    backing = backing_of(storage)
    if nbytes or not (pending.tasks or hasattr(backing.host, "is_captured")):
        finish_work_on(storage)
    else:
        _leave_host_memory(storage)
    host, kept = backing.host, backing.host.nbytes()
    backing.allocate(nbytes, op)
    backing.place = None
    if not (state.is_on and values.resize(host, nbytes, backing.layout[3])):
        host.resize_(nbytes)
    if nbytes > kept and not values.is_missing(backing.base):
        _tensor_over(host, torch.uint8)[kept:].fill_(0xFF)  # NaN in every float format
    _follow_host_storage(storage, min(kept, nbytes))


def _leave_host_memory(storage: UntypedStorage) -> None:
    """Give a storage that is being freed a new host storage. Recorded work may use the old one."""
    backing, host = backing_of(storage), UntypedStorage(0, device=CPU)
    if owner := vars(backing.host).pop("device_storage", None):
        vars(host)["device_storage"] = owner
    backing.host, backing.base = host, _tensor_over(host, backing.base.dtype)


def new_storage(nbytes: int, device: torch.device) -> UntypedStorage:
    backing = Backing(
        by_device[device.index], callers.user_site(), ((nbytes,), (1,), 0, torch.uint8)
    )
    backing.allocate(nbytes, "UntypedStorage")
    launch = machine.launch(machine.current_stream(device.index), "UntypedStorage", (), ticks=0)
    if state.is_on and nbytes > values.FLOAT_LIMIT:  # a copy of true values may yet fill it
        host = _tensor_over(values.new_storage(nbytes, is_fresh=True), torch.uint8)
    else:
        host = torch.full((nbytes,), 0xFF, dtype=torch.uint8, device=CPU)
    return to_device(host, device, launch, False, [backing]).untyped_storage()


def poison(host: Tensor) -> Tensor:
    """Fill new memory, so that code which reads it cannot pass by luck."""
    if state.is_on and values.is_missing(host):
        return host
    whole = _tensor_over(host.untyped_storage(), host.dtype)
    if host.dtype is torch.bool:
        whole.fill_(True)
    elif host.dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        whole.fill_(torch.iinfo(host.dtype).max)  # as an index, -1 would be valid
    else:
        whole.view(torch.uint8).fill_(0xFF)
    return host


def holds_poison(tensor: Tensor) -> bool:
    """Tell whether it holds new memory: a NaN with every bit set, which arithmetic never makes."""
    bits = {torch.float32: torch.int32, torch.float64: torch.int64}.get(tensor.dtype)
    if bits is None or tensor.layout is not torch.strided:
        return False
    return bool((tensor.resolve_neg().view(bits) == -1).any())


def _follow_host_storage(storage: Any, kept: int) -> None:
    backing = backing_of(storage)
    host = backing.host
    if (host.data_ptr(), host.nbytes()) != (storage.data_ptr(), storage.nbytes()):
        backing.place = None
        repoint(storage, host.data_ptr(), host.nbytes())
        copied = [(backing, bytes_up_to(kept), False)] if kept else []  # into the new block
        stream = machine.current_stream(storage.device.index)
        launch = machine.launch(stream, "resize_", copied, ticks=len(copied))
        _observers.tell("allocated", backing, launch, bool(kept))
        machine.raise_late_error()


def _tensor_over(host: UntypedStorage, dtype: torch.dtype) -> Tensor:
    return tensor_at(host, ((host.nbytes() // dtype.itemsize,), (1,), 0, dtype))


def tensor_at(host: UntypedStorage, view: View) -> Tensor:
    sizes, strides, offset, dtype = view
    tensor: Tensor = _alias(_template(CPU, dtype, False))
    set_storage(tensor, host, offset, sizes, strides)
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
        shell = Tensor._make_wrapper_subclass(Shell, (0,), dtype=dtype, device=device)
        template: Tensor = _alias(shell)  # which keeps the device and drops the subclass
    return template
