"""Writing what happens on the simulated devices to the log of a trace."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from harness._util import callers
from harness.errors import StreamRace
from harness.sim import machine, usage
from harness.sim.races.clocks import Clock, Op, Timeline
from harness.sim.races.observers import observers as stream_observers
from harness.sim.races.reports import Report
from harness.tracing.logs import Log
from harness.tracing.records import Allocated, Computed, Launched, Line, Stream, Waited, now


@contextlib.contextmanager
def recording(log: Log) -> Iterator[None]:
    def count(used: usage.Usage) -> None:
        log.write(Allocated(now(), f"{machine.TYPE}:{used.index}", used.allocated))

    for used in tuple(usage.by_device.values()):
        if used.allocated:
            count(used)
    subscriptions: list[tuple[list[Any], object]] = [
        (stream_observers, _Streams(log)),
        (usage.observers, count),
        (usage.refusal_observers, log.mark),
        (machine.fault_observers, log.mark),
    ]
    for observers, observer in subscriptions:
        observers.append(observer)
    try:
        yield
    finally:
        for observers, observer in subscriptions:
            observers.remove(observer)


class _Streams:
    """An observer of the model of streams."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._streams = weakref.WeakKeyDictionary[Timeline, Stream]()
        self._numbers = itertools.count()

    def launched(self, op: Op) -> None:
        thread, stream = threading.get_ident(), self._stream(op.timeline)
        line = op.site and _line_of(op.site[0].co_filename, op.site)
        self._log.write(Launched(now(), thread, op.name, line, stream, op.tick))

    def computed(self, op: Op) -> None:
        self._log.write(Computed(now(), self._stream(op.timeline).number, op.tick))

    def waited(self, timeline: Timeline | None, clock: Clock) -> None:
        ticks = {self._stream(on).number: tick for on, tick in clock.items() if on is not timeline}
        if ticks:
            stream = None if timeline is None else self._stream(timeline)
            line = callers.user_line()
            self._log.write(Waited(now(), threading.get_ident(), line, stream, ticks))

    def host_waited(self, clock: Clock) -> None:
        self.waited(None, clock)

    def raced(self, report: Report) -> None:
        self._log.mark(StreamRace(report.text))

    def _stream(self, timeline: Timeline) -> Stream:
        if (stream := self._streams.get(timeline)) is None:
            new = Stream(next(self._numbers), timeline.name, timeline.is_collective)
            stream = self._streams.setdefault(timeline, new)
        return stream


@functools.lru_cache(4096)
def _line_of(filename: str, site: callers.Site) -> Line:
    """The file is a part of the key, since equal code in two files compares equal."""
    return callers.line_of(site)
