"""Streams, events and vector clocks: which queued work comes before which. It uses no torch."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

Clock = Mapping["Stream", int]
"""For each stream, how many of its launches are known to come before. It is never changed."""
NOTHING: Clock = {}
lock = threading.RLock()  # for what threads share. The collector may free a tensor under it.


class Launch(NamedTuple):
    """One piece of work on a stream: an op, a copy or a collective."""

    stream: "Stream"
    tick: int  # its place there, from 1. An allocation shares that of the launch before it.
    name: str
    site: Any  # where the program launched it
    seen: Clock  # what its stream had waited for

    def is_before(self, clock: Clock) -> bool:
        stream = self.stream
        return self.tick <= stream.settled or self.tick <= clock.get(stream, 0)

    def end(self) -> Clock:
        return {**self.seen, self.stream: self.tick}


def join(first: Clock, second: Clock) -> Clock:
    """Merge two clocks. The result is ``first`` itself if ``second`` adds nothing."""
    if first is second:
        return first
    news = {
        stream: tick
        for stream, tick in second.items()
        if tick > stream.settled and tick > first.get(stream, 0)
    }
    if not news:
        return first
    return {each: tick for each, tick in first.items() if tick > each.settled} | news


def has_finished(work: Clock) -> bool:
    """Whether some thread has waited for all of it."""
    return all(tick <= stream.finished for stream, tick in work.items())


class Event:
    """A point in a stream's work, which other streams and the host can wait for."""

    def __init__(self, clock: Clock = NOTHING) -> None:
        self.clock = clock


class Poll:
    """The answers of ``query()`` or ``is_completed()`` for one stream, event or work.

    Work has always ended here, where on a GPU it may not have. So the answer is false the first
    time that nothing proves it to have ended, and true the next. Code that goes on after a false
    answer is then judged, and a loop that polls still ends.
    """

    _denied: Clock = NOTHING  # the work that the last answer was false for

    def ask(self, work: Clock) -> bool:
        if has_finished(work):
            return True
        is_first = has_finished(self._denied)
        self._denied = work if is_first else NOTHING
        return not is_first


class Host:
    """A thread of the program. What it has waited for precedes all that it launches later."""

    def __init__(self, clock: Clock = NOTHING, *, runs_callback: bool = False) -> None:
        self.clock = clock
        self.runs_callback = runs_callback  # of a future, in place of the thread that attached it
        self.issues: dict[Stream, int] = {}  # by communicator: its latest call before now

    def wait(self, work: Clock) -> None:
        self.clock = join(self.clock, work)
        for stream, tick in work.items():
            stream.finished = max(stream.finished, tick)


class Stream:
    """A queue on one device, which runs its launches in order."""

    def __init__(self, name: str, device_index: int = 0, stream_id: int | None = None) -> None:
        self.name = name
        self.device_index = device_index
        self.stream_id = stream_id
        self.is_collective = stream_id is None  # a group's own stream, which a program cannot name
        self.poll = Poll()
        self.now = 0  # the tick of its latest launch
        self.seen = NOTHING
        self.finished = 0  # the latest tick that some thread has waited for
        self.settled = 0  # launches up to this tick precede everything, in every thread
        self._joined = NOTHING, NOTHING, NOTHING  # a host's clock, ``seen``, and their join

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def handle(self) -> int:
        """As on CUDA, 0 for a default stream and different for each other one."""
        number = id(self) if self.stream_id is None else self.stream_id
        return number and (self.device_index + 1) << 16 | number

    def launch(self, host: Host, name: str, site: Any = None, ticks: int = 1) -> Launch:
        """Queue work. What the host has waited for orders it, but not another thread's next."""
        hosts, own, seen = self._joined
        if hosts is not host.clock or own is not self.seen:
            seen = join(own := self.seen, host.clock)
            self._joined = host.clock, own, seen
        self.now = tick = self.now + ticks
        return _new(Launch, (self, tick, name, site, seen))

    def clock(self) -> Clock:
        return {**self.seen, self: self.now}

    def wait(self, work: Clock) -> None:
        with lock:
            self.seen = join(self.seen, work)

    def settle(self) -> None:
        self.settled = self.finished = self.now
        self.seen, self._joined = NOTHING, (NOTHING, NOTHING, NOTHING)


_new = tuple.__new__  # a third of the cost of calling Launch, which every op would pay
