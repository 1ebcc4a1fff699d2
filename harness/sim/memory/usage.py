"""What this process holds on each GPU: its allocator, its context and NCCL's buffers."""

import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist

from harness._compat.autograd import is_in_backward
from harness._util import callers, scratch
from harness.gpu_models import GIB, MIB
from harness.sim.machine import limits, machine
from harness.sim.machine.captures import captures
from harness.sim.machine.clocks import NOTHING, Clock, Stream, join
from harness.sim.memory import out_of_memory, peaks, settings
from harness.sim.memory.allocator import Allocator
from harness.sim.memory.blocks import ALLOCATED, DEFAULT_POOL, Block, PoolId
from harness.sim.memory.breakdown import CONTEXT, FRAGMENTATION, NCCL, WORKSPACES, Breakdown
from harness.sim.memory.sharing import Holder, SharedGpus

# Estimates. docs/memory.md says where they come from.
_CONTEXT_BYTES = 600 * MIB
_FIRST_COMMUNICATOR, _FURTHER_COMMUNICATOR = 3 * GIB // 2, GIB // 2
_LAUNCH_QUEUE = 1024  # the host blocks once a stream is this many launches behind
_HIGHEST_ADDRESS = 0x7F00_0000_0000
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_check_settings = torch._C._accelerator_setAllocatorSettings
_observers = machine.observers


class Usage:
    """This process's memory on one GPU. It is the driver of its allocator."""

    def __init__(self, index: int) -> None:
        self.index, self.slot, self._model = index, machine.slot_of(index), machine.model
        self.allocator = Allocator(self, self._model.memory, not self._model.counts_only_tensors)
        self.has_context = False
        self.first_line = ""  # of the program, where it made the context
        self.outside = {CONTEXT: 0, NCCL: 0}  # of the allocator
        self.fraction: float | None = None
        self.peaks = [peaks.Peak()]  # the first is since the start, and the rest are watched blocks
        self.workspaces: dict[object, Block] = {}
        self.pools: dict[int, list[PoolId]] = {}  # that a thread allocates from, innermost last
        self.frames: Callable[[], Any] | None = None  # gives a new block's stack, for snapshots
        self._communicators = weakref.WeakSet[Any]()
        self._serial, self._address = 0, _HIGHEST_ADDRESS
        self._queued: dict[Stream, collections.deque[tuple[int, Clock]]] = {}
        self._ended = NOTHING
        # The collector may free a tensor at any moment, even inside the allocator. Such a free is
        # left for whoever holds the lock.
        self._lock = threading.Lock()
        self._dropped: collections.deque[tuple[Block, Any]] = collections.deque()

    # Blocks

    def allocate(
        self, nbytes: int, stream: Stream, made_at: callers.Site, layout: Any, role: str
    ) -> Block:
        """Allocate above 0 bytes, or raise ``torch.OutOfMemoryError``."""
        if not self.has_context:
            self.make_context()
        allocator, has_grown = self.allocator, False
        with self._lock:
            if self._dropped:
                self._free_dropped()
            if allocator.awaiting:
                self._note_queue(stream)
            pool_id = self._current_pool() if self.pools else DEFAULT_POOL
            if captures and stream in captures:
                pool_id = captures[stream].pool_id
            if (block := allocator.allocate(nbytes, stream, pool_id)) is not None:
                block.serial = self._serial = self._serial + 1
                block.made_at, block.layout, block.role = made_at, layout, role
                block.frames = self.frames and self.frames()
                for peak in self.peaks:
                    if allocator.allocated > peak.allocated:
                        peak.allocated, peak.serial = allocator.allocated, self._serial
                        peak.freed, has_grown = [], True
                    if allocator.reserved > peak.reserved:
                        peak.reserved, has_grown = allocator.reserved, True
        if block is None:
            _observers.tell("refusing", self, nbytes, stream)
            raise _told(out_of_memory.from_allocator(self, nbytes))
        if has_grown:
            _observers.tell("memory_grew", self)
        for tell in _observers.memory_changed:
            tell(self)
        return block

    def free(self, block: Block, other_streams: Collection[Stream] = ()) -> None:
        """Free a block, which comes back once those streams have ended their work so far."""
        self._dropped.append((block, other_streams and {each: each.now for each in other_streams}))
        if not machine.driver.is_forked and self._lock.acquire(False):
            try:
                self._free_dropped()
            finally:
                self._lock.release()
            for tell in _observers.memory_changed:
                tell(self)

    @contextlib.contextmanager
    def locked(self) -> Iterator[Allocator]:
        """Give the allocator to this thread alone, with every free done."""
        with self._lock:
            self._free_dropped()
            yield self.allocator

    @property
    def allocated(self) -> int:
        return self.allocator.allocated

    def empty_cache(self, pool_id: PoolId | None = None) -> None:
        with self.locked() as allocator:
            allocator.empty_cache(pool_id)

    def empty_cache_soon(self, pool_id: PoolId) -> None:
        """For a finalizer. Inside the allocator, it leaves that to the next ``empty_cache``."""
        if not self._lock.locked():
            self.empty_cache(pool_id)

    def clear_workspaces(self) -> None:
        while self.workspaces:
            self.free(self.workspaces.popitem()[1])

    def set_fraction(self, fraction: float | None) -> None:
        self.fraction = fraction
        share = (
            self.allocator.settings.per_process_memory_fraction if fraction is None else fraction
        )
        self.allocator.limit = int(share * self._model.memory) if share < 1 else None

    def _free_dropped(self) -> None:
        while self._dropped:
            block, ticks = self._dropped.popleft()
            self.allocator.free(block, ticks)
            for peak in self.peaks:
                if block.serial <= peak.serial:
                    peak.freed.append(block)

    def _current_pool(self) -> PoolId:
        """Backward ignores the caller's pool, since on CUDA it has a thread of its own."""
        own = self.pools.get(threading.get_ident())
        return own[-1] if own and not is_in_backward() else DEFAULT_POOL

    # What it all consists of

    def breakdown(self, peak: peaks.Peak | None = None) -> Breakdown:
        """Split what is held at that peak, or else now."""
        _observers.tell("surveying")
        with self.locked() as allocator:
            live = [block for block in allocator.blocks() if block.state is ALLOCATED]
            blocks = live if peak is None else peak.blocks(live)
            idle = (peak or allocator).reserved - (peak or allocator).allocated
        rest = {FRAGMENTATION: idle, **(self if peak is None else peak).outside}
        split = peaks.split(blocks, rest)
        return Breakdown(split.parts, split.lines, machine.has_unfused_code)

    def restart_peak(self) -> None:
        self.peaks[0] = self._peak_from_now()

    def _peak_from_now(self) -> peaks.Peak:
        with self.locked() as allocator:
            peak = peaks.Peak(allocator.allocated, allocator.reserved, self._serial)
        peak.outside |= self.outside
        return peak

    @contextlib.contextmanager
    def watching(self) -> Iterator[peaks.Peak]:
        self.peaks.append(peak := self._peak_from_now())
        try:
            yield peak
        finally:
            self.peaks.remove(peak)

    def holders(self) -> list[Holder]:
        """List the processes on this GPU."""
        with self.locked():
            return shared().holders(self.slot)

    # Outside the allocator

    def make_context(self) -> None:
        if self.has_context:
            return
        machine.driver.refuse_if_forked()
        self.allocator.settings = current_settings()
        self.set_fraction(self.fraction)
        self.first_line = callers.where()
        if not self._set_outside(CONTEXT, _CONTEXT_BYTES):
            raise _told(out_of_memory.for_context(self, _CONTEXT_BYTES))
        self.has_context = True
        _observers.tell("memory_grew", self)

    def add_communicator(self, communicator: object) -> None:
        """Count a communicator's buffers. NCCL does not make torch empty its cache for them."""
        if communicator not in self._communicators:
            self.make_context()
            needed = _nccl_bytes(len(self._communicators) + 1)
            if not self._set_outside(NCCL, needed):
                raise _told(out_of_memory.for_nccl(self, needed - self.outside[NCCL]))
            self._communicators.add(communicator)
            _observers.tell("memory_grew", self)

    def remove_communicator(self, communicator: object) -> None:
        if communicator in self._communicators:
            self._communicators.remove(communicator)
            self._set_outside(NCCL, _nccl_bytes(len(self._communicators)))

    @property
    def has_communicator(self) -> bool:
        return bool(self._communicators)

    def reset(self) -> None:
        """Between tests: drop all but the live tensors, so that no test depends on the last."""
        self.fraction, self.frames, self.allocator.record = None, None, None
        if not self.has_context:
            return
        self.clear_workspaces()
        self.empty_cache()
        self._communicators.clear()
        self._queued.clear()
        self.has_context = False
        if self.allocator.reserved:
            self._set_outside(NCCL, 0)
        else:
            self.outside = dict.fromkeys(self.outside, 0)
            shared().leave(self.slot)

    def _set_outside(self, part: str, nbytes: int) -> bool:
        nbytes = 0 if self._model.counts_only_tensors else nbytes
        with self.locked():
            if is_taken := self.take(nbytes - self.outside[part]):
                self.outside[part] = nbytes
                for peak in self.peaks:
                    peak.outside[part] = max(nbytes, peak.outside.get(part, 0))
        return is_taken

    # For the allocator

    def take(self, nbytes: int) -> bool:
        total = self.allocator.reserved + sum(self.outside.values()) + nbytes
        given = os.environ.get("RANK", "")
        rank = dist.get_rank() if dist.is_initialized() else int(given) if given.isdecimal() else -1
        holder = Holder(os.getpid(), rank, total, self.first_line)
        return shared().hold(self.slot, holder, self._model.memory if nbytes > 0 else None)

    def give_back(self, nbytes: int) -> None:
        self.take(-nbytes)

    def address_for(self, nbytes: int) -> int:
        """Count down, as Linux mostly does. Among equal blocks the lowest is taken."""
        self._address -= nbytes
        return self._address

    def progress(self, stream: Stream) -> int:
        """Suppose that the GPU is as far behind the host as it can be."""
        return max(stream.finished, stream.now - _LAUNCH_QUEUE, self._ended.get(stream, 0))

    def _note_queue(self, stream: Stream) -> None:
        """Count as ended what this stream had waited for a whole queue of launches ago."""
        queue = self._queued.setdefault(stream, collections.deque())
        if not queue or queue[-1][1] is not stream.seen:
            queue.append((stream.now, stream.seen))
        while queue and queue[0][0] + _LAUNCH_QUEUE <= stream.now:
            self._ended = join(self._ended, queue.popleft()[1])


def _nccl_bytes(communicators: int) -> int:
    return communicators and _FIRST_COMMUNICATOR + (communicators - 1) * _FURTHER_COMMUNICATOR


def _told(error: Exception) -> Exception:
    """Tell the observers of the error. Held by the frame that raises, it would make a cycle."""
    _observers.tell("ran_out")
    _observers.tell("faulted", error)
    return error


class _ByDevice(dict[int, Usage]):
    def __missing__(self, index: int) -> Usage:
        return self.setdefault(index, Usage(index))


by_device = _ByDevice()
_shared: SharedGpus | None = None
_settings: settings.Settings | None = None


def share(gpus: SharedGpus) -> None:
    """Hold the GPUs together with the other processes that have this table."""
    global _shared
    _shared = gpus


def shared() -> SharedGpus:
    if _shared is None:
        share(SharedGpus(scratch.memory_file("harness-gpus")))
    assert _shared is not None
    return _shared


def current_settings() -> settings.Settings:
    """Return the allocator's settings. The variable is read when they are first needed."""
    if _settings is None:
        name = next((each for each in _VARIABLES if each in os.environ), "")
        _apply(os.environ.get(name, ""), settings.Settings())
    assert _settings is not None
    return _settings


def change_settings(text: str) -> None:
    _apply(text, current_settings())


def _apply(text: str, before: settings.Settings) -> None:
    global _settings
    if text:
        _check_settings(text)
    _settings = settings.parse(text, before)
    for each in tuple(by_device.values()):
        each.allocator.settings = _settings
    if "cudaMallocAsync" in text:
        limits.warn_unchecked("backend:cudaMallocAsync", "Memory is the native allocator's")


def allocate_briefly(usage: Usage, stream: Stream, sizes: Collection[int]) -> None:
    """Allocate a kernel's temporaries, and free them again."""
    with contextlib.ExitStack() as held:
        for nbytes in filter(None, sizes):
            held.callback(usage.free, usage.allocate(nbytes, stream, None, None, WORKSPACES))


def reset() -> None:
    global _settings
    _settings = None
    for each in tuple(by_device.values()):
        each.reset()
