"""One simulated GPU and its streams."""

import collections
import itertools
import weakref
from collections.abc import Iterator

from harness.sim.machine.clocks import Clock, Stream, join, lock

POOL_SIZE = 32  # torch hands out this many streams for each device and priority, in turn
LOWEST_PRIORITY, HIGHEST_PRIORITY = 0, -3


class Device:
    """A GPU, by this process's number for it."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.default_stream = Stream(f"the default stream of cuda:{index}", index, 0)
        self._by_id = {0: self.default_stream}
        self._of_groups = weakref.WeakSet[Stream]()
        self._turns: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
        self.suppose_earlier_work()

    def stream(self, stream_id: int) -> Stream:
        if (stream := self._by_id.get(stream_id)) is None:
            name = f"stream {(self.index + 1) << 16 | stream_id:#x} of cuda:{self.index}"
            stream = self._by_id.setdefault(stream_id, Stream(name, self.index, stream_id))
        return stream

    def next_stream_id(self, priority: int) -> int:
        """Make an id as torch does: the place in the pool, the priority, and a set bit."""
        level = -max(HIGHEST_PRIORITY, min(priority, LOWEST_PRIORITY))
        return (next(self._turns[level]) % POOL_SIZE) << 5 | (level + 1) << 1 | 1

    def callback_stream(self, turn: int) -> Stream:
        """Take a stream from a separate pool, so that no callback orders the program's."""
        return self.stream((POOL_SIZE + turn % POOL_SIZE) << 5 | 0b11)

    def new_group_stream(self, name: str) -> Stream:
        stream = Stream(name, self.index)
        with lock:
            self._of_groups.add(stream)
        return stream

    def streams(self) -> list[Stream]:
        with lock:
            return [*self._by_id.values(), *self._of_groups]

    def clock(self) -> Clock:
        """Return the clock of all its work so far."""
        work: Clock = {}
        for stream in self.streams():
            if stream.now > stream.settled or stream.seen:
                work = join(work, stream.clock())
        return work

    def suppose_earlier_work(self) -> None:
        """Count the default stream as used, since a test stands for a piece of a program."""
        self.default_stream.now += 1
