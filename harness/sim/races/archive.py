"""Old accesses to a buffer, kept element by element.

A program that takes a new slice at each step and never makes the host wait has ever more unfinished
accesses. In a list, each new access would be compared with all of them.
"""

from typing import Any

import numpy as np

from harness._util import regions
from harness._util.regions import Region
from harness.sim.machine.clocks import NOTHING, Launch, Stream

_ORIGIN_BITS = 20


class Archive:
    """One stream's latest read, or latest write, of each element."""

    def __init__(self, stream: Stream, unit: int) -> None:
        """Start an archive of elements of ``unit`` bytes."""
        self._stream = stream
        self._unit = unit
        self._marks = np.zeros(0, np.int64)  # a tick, and below it the number of an origin
        self._origins: dict[tuple[str, Any], int] = {}  # the ops' names and sites
        self.latest: Launch | None = None

    def add(self, region: Region, launch: Launch) -> None:
        if not (elements := self._elements(region)).size:
            return
        if (needed := elements.max() + 1) > len(self._marks):
            self._marks = np.pad(self._marks, (0, max(needed - len(self._marks), len(self._marks))))
        origin = self._origins.setdefault((launch.name, launch.site), len(self._origins))
        self._marks[elements] = np.maximum(
            self._marks[elements], launch.tick << _ORIGIN_BITS | origin
        )
        if self.latest is None or launch.tick > self.latest.tick:
            self.latest = launch

    def after(self, tick: int, region: Region) -> Launch | None:
        """The latest op on a part of the region, if it is later than ``tick``."""
        if self.latest is None or self.latest.tick <= tick:
            return None
        elements = self._elements(region)
        mark = int(self._marks[elements[elements < len(self._marks)]].max(initial=0))
        found, origin = divmod(mark, 1 << _ORIGIN_BITS)
        if found <= tick:
            return None
        return Launch(self._stream, found, *list(self._origins)[origin], NOTHING)

    def _elements(self, region: Region) -> Any:
        size = regions.view_of(region)[3].itemsize
        covered = regions.starts_of(region)[:, None] + np.arange(0, size, self._unit)
        return covered.ravel() // self._unit
