"""Catching a tensor on the wrong device at the line that makes it."""

import collections
import contextlib
import gc
import linecache
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from harness import devices
from harness._compat.modes import OpOverload, OpWatcher, unwatched
from harness._compat.sharded import BOOKKEEPING_MODULES
from harness._compat.tensors import FakeTensor, is_traceable_wrapper_subclass, sparse_values
from harness._compat.threads import mode_in_new_threads
from harness._util import callers
from harness.checks.placement import Device, resolve_device
from harness.checks.precision import op_tensors
from harness.rank import runtime

# Modules that keep CPU or meta tensors on purpose: rank tables, random state, shape inference.
_BOOKKEEPERS = (*BOOKKEEPING_MODULES, "harness.sim.ops.generators")
# And these keep integers there: a packed sequence's batch sizes, DDP's map of used parameters.
_COUNTERS = ("torch.nn.parallel.distributed", "torch.nn.utils.rnn")
# torch.tensor() and unpickling allocate out of sight, and then show their result to one of these.
_ADOPTING_OPS = (
    torch.ops.aten.lift_fresh.default,
    torch.ops.aten.set_.source_Storage,
    torch.ops.aten.set_.source_Storage_storage_offset,
)


@contextlib.contextmanager
def watch_devices(device: Device, *, allow: Iterable[Device] | Device = ()) -> Iterator[None]:
    """Fail when the block leaves a new tensor on another device, naming the line that made it.

    A temporary on the CPU or on this rank's own device is fine once it is dropped. One on another
    rank's accelerator never is, since that alone costs a CUDA context there. ``allow`` lists other
    devices that are fine. It watches this thread, its backward passes, and the threads that start
    in the block. On simulated devices it also sees what any other thread puts on them.
    """
    __tracebackhide__ = True
    expected = resolve_device(device)
    fine = {expected, *map(resolve_device, [allow] if isinstance(allow, Device) else allow)}
    watcher = _Watcher(fine)
    with watcher.watching():
        yield
    if watcher.strays():
        gc.collect()
    if strays := watcher.strays():
        lines = []
        for origin, count in collections.Counter(strays).items():
            many = "a tensor" if count == 1 else f"{count} tensors"
            lines.append(
                f"  {callers.describe(origin.line)} made {many} on {origin.device} ({origin.op})"
            )
            if origin.line is not None:
                lines.append(f"      {linecache.getline(*origin.line).strip()}")
        raise AssertionError(
            f"the block put tensors on devices other than {expected}:\n" + "\n".join(lines) + "\n"
            "Pass device= where they are made. If one is meant to be there, use allow=[device]."
        )


class _Origin(NamedTuple):
    """Where a tensor on an unexpected device was made."""

    line: tuple[str, int] | None
    device: torch.device
    op: str


class _Thread(threading.local):
    has_mode = False


class _Watcher:
    """Notes the tensors that any thread makes elsewhere during one ``watch_devices`` block."""

    def __init__(self, fine: set[torch.device]) -> None:
        self.fine = fine
        self.is_open = True  # a thread may outlive the block
        rank = runtime.current()
        self._own = rank.world.device if rank else None
        self._thread = _Thread()
        self._lock = threading.RLock()
        self._if_kept: weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin]
        self._if_kept = weakref.WeakKeyDictionary()
        self._regardless: list[_Origin] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with (
                self._mode(in_new_thread=False),
                mode_in_new_threads(lambda: self._mode(in_new_thread=True)),
                devices.current().observing(self._see_allocation),
            ):
                yield
        finally:
            self.is_open = False

    def strays(self) -> list[_Origin]:
        with self._lock:
            return [*self._regardless, *self._if_kept.values()]

    def note(self, tensor: torch.Tensor, origin: _Origin) -> None:
        with self._lock:
            if _is_off_accelerator(tensor) or tensor.device == self._own:
                self._if_kept.setdefault(_memory_of(tensor), origin)
            else:
                self._regardless.append(origin)

    def _mode(self, *, in_new_thread: bool) -> "_ThreadWatcher":
        self._thread.has_mode = True
        return _ThreadWatcher(self, in_new_thread)

    def _see_allocation(self, tensor: torch.Tensor) -> None:
        """Note a tensor made in a thread that was running already, where no mode can be entered."""
        if tensor.device not in self.fine and not self._thread.has_mode:
            place = f"in thread {threading.current_thread().name}"
            self.note(tensor, _Origin(callers.user_line(), tensor.device, place))


class _ThreadWatcher(OpWatcher):
    """Shows a ``_Watcher`` the new tensors of one thread's ops."""

    def __init__(self, watcher: _Watcher, in_new_thread: bool) -> None:
        super().__init__()
        self._watcher = watcher
        self._in_new_thread = in_new_thread

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        inputs = op_tensors((args, kwargs))
        if any(is_traceable_wrapper_subclass(tensor) for tensor in inputs):
            return NotImplemented  # a DTensor, say: see the ops on its local tensors instead
        result = op(*args, **(kwargs or {}))
        for tensor in op_tensors(result) if self._watcher.is_open else ():
            if tensor.device not in self._watcher.fine and not isinstance(tensor, FakeTensor):
                self._consider(op, tensor, inputs)
        return result

    def _consider(self, op: OpOverload, tensor: torch.Tensor, inputs: list[torch.Tensor]) -> None:
        memory = _memory_of(tensor)
        if op not in _ADOPTING_OPS and any(_memory_of(each) is memory for each in inputs):
            return
        line = callers.user_line()
        # torch's own threads stage data on the host: a DataLoader's batches, a checkpoint.
        is_staging = self._in_new_thread and line is None
        if not (_is_off_accelerator(tensor) and (is_staging or _is_bookkeeping(tensor))):
            self._watcher.note(tensor, _Origin(line, tensor.device, op.name()))


def _is_off_accelerator(tensor: torch.Tensor) -> bool:
    return tensor.device.type in ("cpu", "meta")


def _memory_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """What stays alive for as long as the tensor, or any view of it, does."""
    if tensor.layout is torch.strided:
        return tensor.untyped_storage()
    with unwatched():
        return sparse_values(tensor).untyped_storage()


def _is_bookkeeping(tensor: torch.Tensor) -> bool:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        if module in _BOOKKEEPERS or (module.startswith("torch.optim.") and tensor.ndim == 0):
            return True
        is_counting = not tensor.is_floating_point() and frame.f_code is not pad_sequence.__code__
        if module in _COUNTERS and is_counting:
            return True
        if not module.startswith(("torch", "harness.")):
            break
    return False
