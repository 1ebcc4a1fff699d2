"""Watching the model from outside, as a trace does."""

from typing import Protocol

from harness.sim.races.clocks import Clock, Op, Timeline
from harness.sim.races.reports import Report


class Observer(Protocol):
    """Each method is called in the thread that does the thing."""

    def launched(self, op: Op) -> None: ...

    def computed(self, op: Op) -> None: ...

    def waited(self, timeline: Timeline, clock: Clock) -> None: ...

    def host_waited(self, clock: Clock) -> None: ...

    def raced(self, report: Report) -> None: ...


observers: list[Observer] = []
