"""Writing what happens on the simulated devices to the log of a trace."""

import contextlib
import functools
import itertools
import threading
import weakref

from harness._util import callers
from harness.sim.machine import clocks, machine
from harness.sim.memory import usage
from harness.tracing.logs import Log
from harness.tracing.records import Allocated, Computed, Launched, Line, Stream, Waited, now


def recording(log: Log) -> contextlib.AbstractContextManager[None]:
    tracer = _Tracer(log)
    for used in tuple(usage.by_device.values()):
        if used.allocated:
            tracer.memory_changed(used)
    return machine.observers.including(tracer)


class _Tracer:
    """An observer of the machine."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._streams = weakref.WeakKeyDictionary[clocks.Stream, Stream]()
        self._numbers = itertools.count()

    def launched(self, launch: clocks.Launch, touches: object) -> None:
        thread, stream, site = threading.get_ident(), self._stream(launch.stream), launch.site
        line = site and _line_of(site[0].co_filename, site)
        self._log.write(Launched(now(), thread, launch.name, line, stream, launch.tick))

    def computed(self, launch: clocks.Launch) -> None:
        self._log.write(Computed(now(), self._stream(launch.stream).number, launch.tick))

    def stream_waited(self, waiter: clocks.Stream | None, event: clocks.Event) -> None:
        ticks = {self._stream(on).number: at for on, at in event.clock.items() if on is not waiter}
        if ticks:
            stream = None if waiter is None else self._stream(waiter)
            line = callers.user_line()
            self._log.write(Waited(now(), threading.get_ident(), line, stream, ticks))

    def host_waiting(self, event: clocks.Event) -> None:
        self.stream_waited(None, event)

    def memory_changed(self, used: usage.Usage) -> None:
        self._log.write(Allocated(now(), f"cuda:{used.index}", used.allocated))

    def faulted(self, error: BaseException) -> None:
        self._log.mark(error)

    def _stream(self, own: clocks.Stream) -> Stream:
        if (stream := self._streams.get(own)) is None:
            new = Stream(next(self._numbers), own.name, own.is_collective)
            stream = self._streams.setdefault(own, new)
        return stream


@functools.lru_cache(4096)
def _line_of(filename: str, site: callers.Site) -> Line:
    """Find a site's line. The file is in the key, since equal code in two files is equal."""
    return callers.line_of(site)
