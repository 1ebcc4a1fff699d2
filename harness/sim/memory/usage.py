"""Counting the memory that this process holds on each simulated device."""

import dataclasses
import threading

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
    """One figure of ``memory_stats()``, under its names there."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def exchange(self, old: int, new: int) -> None:
        self.freed += old
        self.allocated += new
        self.current = current = self.current + new - old
        if current > self.peak:
            self.peak = current


class Usage:
    """What this process has on one device, in bytes and in blocks. A block is one storage."""

    def __init__(self, index: int | None = None) -> None:
        self.index = index  # None for memory that is counted elsewhere
        self.limit = None if index is None else capacity
        self.sizes, self.requested, self.blocks = Counter(), Counter(), Counter()
        self.refusals = 0

    @property
    def allocated(self) -> int:
        return self.sizes.current

    def admit(self, nbytes: int) -> None:
        """Raise ``torch.OutOfMemoryError`` unless a new block of that size fits."""
        size = rounded(nbytes) if is_rounded else nbytes
        if size and self.limit is not None and self.allocated + size > self.limit:
            self.refusals += 1
            raise _told(out_of_memory.error(self, size, capacity, Block))

    def reset_peaks(self) -> None:
        for counter in (self.sizes, self.requested, self.blocks):
            counter.peak = counter.current

    def reset_totals(self) -> None:
        self.refusals = 0
        for counter in (self.sizes, self.requested, self.blocks):
            counter.allocated = counter.freed = 0


def _told(error: Exception) -> Exception:
    """A function, since a variable in the frame that raises would keep its tensors in a cycle."""
    machine.observers.tell("faulted", error)
    return error


class _ByDevice(dict[int, Usage]):
    def __missing__(self, index: int) -> Usage:
        return self.setdefault(index, Usage(index))


by_device = _ByDevice()
_observers = machine.observers
_counting = threading.RLock()  # tensors are also freed by gloo's threads, and by the collector


def configure(nbytes: int | None, *, round_up: bool) -> None:
    """Give each device that much memory. Blocks that exist keep their sizes."""
    global capacity, is_rounded
    if (capacity, is_rounded) != (nbytes, round_up):
        capacity, is_rounded = nbytes, round_up
        for each in tuple(by_device.values()):
            each.limit = nbytes
            each.reset_peaks()


class Block:
    """One storage's share of a device's memory. Its owner calls ``count`` when its size changes."""

    def __init__(self, usage: Usage, nbytes: int, made_at: callers.Site, base: Tensor) -> None:
        self.usage = usage
        self.made_at = made_at
        self.base = base  # the tensor that it was made for
        self.nbytes = self.size = 0  # as requested, and as counted
        if usage.limit is not None:
            usage.admit(nbytes)
        self.count(nbytes)

    def count(self, nbytes: int) -> None:
        usage, size = self.usage, rounded(nbytes) if is_rounded else nbytes
        with _counting:
            usage.sizes.exchange(self.size, size)
            usage.requested.exchange(self.nbytes, nbytes)
            usage.blocks.exchange(self.nbytes > 0, nbytes > 0)
            self.nbytes, self.size = nbytes, size
            for tell in _observers.memory_changed if usage.index is not None else ():
                tell(usage)
