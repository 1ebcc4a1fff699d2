"""Counting the memory that this process holds on each simulated device."""

import dataclasses

from torch import Tensor

from harness._util import callers
from harness.sim.machine import machine
from harness.sim.memory import out_of_memory

# The constants of CUDA's caching allocator, from c10/core/AllocatorConfig.h.
_SMALLEST_BLOCK = 512
_LARGEST_SMALL_BLOCK = 2**20
_NEEDS_OWN_SEGMENT = 10 * 2**20
_SEGMENT_STEP = 2 * 2**20

capacity: int | None = None  # of each device. Without one, it is the host's memory.
is_rounded = False


def rounded(nbytes: int) -> int:
    """The block that the caching allocator cuts from a new segment for such a request."""
    size = -(-nbytes // _SMALLEST_BLOCK) * _SMALLEST_BLOCK
    # What is left of a large segment is split off only if it could serve another large request.
    if size >= _NEEDS_OWN_SEGMENT and (rest := -size % _SEGMENT_STEP) <= _LARGEST_SMALL_BLOCK:
        return size + rest
    return size


@dataclasses.dataclass(slots=True)
class Counter:
    """One figure of ``memory_stats()``. Both sums only grow, so threads need no lock."""

    allocated: int = 0
    freed: int = 0
    peak: int = 0
    forgotten: tuple[int, int] = (0, 0)  # of the first two, when they were last reset

    def as_dict(self) -> dict[str, int]:
        totals = self.allocated - self.forgotten[0], self.freed - self.forgotten[1]
        figures = self.allocated - self.freed, self.peak, *totals
        return dict(zip(("current", "peak", "allocated", "freed"), figures, strict=True))


class Usage:
    """What this process has on one device, in bytes and in blocks. A block is one storage."""

    def __init__(self, index: int | None = None) -> None:
        self.index = index  # None for memory that is counted elsewhere
        self.limit = None if index is None else capacity
        self.counters = self.sizes, self.requested, self.blocks = Counter(), Counter(), Counter()
        self.refusals = 0

    @property
    def allocated(self) -> int:
        return self.sizes.allocated - self.sizes.freed

    def admit(self, nbytes: int) -> None:
        """Raise ``torch.OutOfMemoryError`` unless a new block of that size fits."""
        size = rounded(nbytes) if is_rounded else nbytes
        if size and self.limit is not None and self.allocated + size > self.limit:
            self.refusals += 1
            raise _told(out_of_memory.error(self, size, capacity, Block))

    def reset_peaks(self) -> None:
        for counter in self.counters:
            counter.peak = counter.allocated - counter.freed

    def reset_totals(self) -> None:
        self.refusals = 0
        for counter in self.counters:
            counter.forgotten = counter.allocated, counter.freed


def _told(error: Exception) -> Exception:
    """Tell the observers of the error. Held by the frame that raises, it would make a cycle."""
    machine.observers.tell("faulted", error)
    return error


class _ByDevice(dict[int, Usage]):
    def __missing__(self, index: int) -> Usage:
        return self.setdefault(index, Usage(index))


by_device = _ByDevice()
_observers = machine.observers


def configure(nbytes: int | None, *, round_up: bool) -> None:
    """Give each device that much memory. Blocks that exist keep their sizes."""
    global capacity, is_rounded
    if (capacity, is_rounded) != (nbytes, round_up):
        capacity, is_rounded = nbytes, round_up
        for each in tuple(by_device.values()):
            each.limit = nbytes
            each.reset_peaks()


class Block:
    """One storage's share of a device's memory."""

    def __init__(self, usage: Usage, nbytes: int, made_at: callers.Site, base: Tensor) -> None:
        self.usage, self.made_at, self.nbytes, self.size = usage, made_at, 0, 0
        self.base = base  # the tensor that it was made for
        if usage.limit is not None:
            usage.admit(nbytes)
        self.count(nbytes)

    def count(self, nbytes: int) -> None:
        """Change the bytes that it requests, of which ``size`` is what the device gives up."""
        usage = self.usage
        if self.nbytes:
            usage.sizes.freed += self.size
            usage.requested.freed += self.nbytes
            usage.blocks.freed += 1
        self.nbytes, self.size = nbytes, rounded(nbytes) if is_rounded else nbytes
        if nbytes:
            usage.sizes.allocated += self.size
            usage.requested.allocated += nbytes
            usage.blocks.allocated += 1
            for counter in usage.counters:
                if counter.allocated - counter.freed > counter.peak:
                    counter.peak = counter.allocated - counter.freed
        if _observers.memory_changed and usage.index is not None:
            _observers.tell("memory_changed", usage)
