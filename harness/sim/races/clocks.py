"""Vector clocks: which of the work that is queued on a GPU comes before which."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

Clock = Mapping["Timeline", int]
"""For each stream, how many of its ops are known to come before. It is never changed in place."""
NOTHING: Clock = {}
lock = threading.RLock()  # for what threads share. The collector may free a tensor under it.


class Op(NamedTuple):
    """One piece of work on a stream."""

    timeline: "Timeline"
    tick: int  # its place there, from 1. An allocation shares that of the op before it.
    name: str
    site: Any  # where the program launched it
    seen: Clock  # what its stream had waited for

    def is_before(self, clock: Clock) -> bool:
        timeline = self.timeline
        return self.tick <= timeline.settled or self.tick <= clock.get(timeline, 0)

    def end(self) -> Clock:
        return {**self.seen, self.timeline: self.tick}


def join(first: Clock, second: Clock) -> Clock:
    """What either knows. It is ``first`` itself if ``second`` adds nothing."""
    if first is second:
        return first
    news = {
        timeline: tick
        for timeline, tick in second.items()
        if tick > timeline.settled and tick > first.get(timeline, 0)
    }
    if not news:
        return first
    return {each: tick for each, tick in first.items() if tick > each.settled} | news


def has_finished(work: Clock) -> bool:
    """Whether some thread has waited for all of it."""
    return all(tick <= timeline.finished for timeline, tick in work.items())


class Host:
    """A thread of the program. What it has waited for precedes all that it launches later."""

    def __init__(self, clock: Clock = NOTHING, *, runs_callback: bool = False) -> None:
        self.clock = clock
        self.runs_callback = runs_callback  # of a future, in place of the thread that attached it
        self.issues: dict[Host, int] = {}  # how many NCCL calls of each thread precede this one

    def wait(self, event: Clock) -> None:
        self.clock = join(self.clock, event)
        for timeline, tick in event.items():
            timeline.finished = max(timeline.finished, tick)


class Timeline:
    """A stream, which runs its ops in order. An event is the clock that ``record`` returns."""

    def __init__(self, name: str, device: int = 0, stream_id: int | None = None) -> None:
        self.name = name
        self.device = device
        self.stream_id = stream_id
        self.is_collective = stream_id is None  # a group's own stream, which a program cannot name
        self.now = 0  # the tick of its latest op
        self.seen = NOTHING
        self.finished = 0  # the latest tick that some thread has waited for
        self.settled = 0  # ops up to this tick precede everything, in every thread
        self.freed_early: list[Any] = []  # memory of its pool that another stream may still use
        self._hosts_clock = NOTHING

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def launch(self, host: Host, name: str, site: Any = None, ticks: int = 1) -> Op:
        if host.clock is not self._hosts_clock:
            self.wait(host.clock)
            self._hosts_clock = host.clock
        self.now = tick = self.now + ticks
        return _new(Op, (self, tick, name, site, self.seen))

    def record(self) -> Clock:
        return {**self.seen, self: self.now}

    def wait(self, event: Clock) -> None:
        with lock:
            self.seen = join(self.seen, event)

    def settle(self) -> None:
        self.settled = self.finished = self.now
        self.seen = self._hosts_clock = NOTHING
        self.freed_early = []


_new = tuple.__new__  # a third of the cost of calling Op, which every op would pay
