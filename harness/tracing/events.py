"""Chrome's trace event format, as far as it is used here."""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import NamedTuple, TextIO

START = '{"otherData": {"times": '
_SHORTEST = 2  # microseconds. An arrow is bound to a slice by a time that is strictly inside it.


@dataclasses.dataclass
class Track:
    """A row of slices. To the format it is a thread."""

    pid: int
    tid: int
    busy_until: int = 0


class Slice(NamedTuple):
    track: Track
    start: int


class Events:
    """Writes each event at once. The format leaves their sorting to the viewer."""

    def __init__(self, file: TextIO, origin: int, note: str) -> None:
        self._file = file
        self._origin = origin
        self._numbers = itertools.count(1)
        self._arrows = itertools.count(1)
        self._separator = ""
        file.write(f'{START}{_encode(note)}}}, "traceEvents": [')

    def finish(self) -> None:
        self._file.write("\n]}\n")

    def process(self, name: str) -> int:
        pid = next(self._numbers)
        self._add(ph="M", name="process_name", pid=pid, args={"name": name})
        self._add(ph="M", name="process_sort_index", pid=pid, args={"sort_index": pid})
        return pid

    def track(self, pid: int, name: str) -> Track:
        tid = next(self._numbers)
        self._add(ph="M", name="thread_name", pid=pid, tid=tid, args={"name": name})
        return Track(pid, tid)

    def slice(
        self, track: Track, kind: str, name: str, start: int, end: int, args: Mapping[str, object]
    ) -> Slice:
        """Add a slice, put off until the track is free, as on a stream.

        Viewers drop what overlaps.
        """
        start = max(start, track.busy_until)
        track.busy_until = end = max(end, start + _SHORTEST)
        self._add_on(track, start, ph="X", cat=kind, name=name, dur=end - start, args=args)
        return Slice(track, start)

    def arrow(self, kind: str, source: Slice, target: Slice) -> None:
        """Draw an arrow between two slices. ``target`` must not start before ``source``."""
        common = {"cat": kind, "name": kind, "id": next(self._arrows)}
        self._add_on(source.track, source.start + 1, ph="s", **common)
        self._add_on(target.track, target.start + 1, ph="f", bp="e", **common)

    def counter(self, pid: int, name: str, time: int, nbytes: int) -> None:
        self._add(ph="C", name=name, pid=pid, ts=time - self._origin, args={"bytes": nbytes})

    def mark(self, track: Track, name: str, time: int, args: Mapping[str, object]) -> None:
        self._add_on(track, time, ph="i", s="t", cat="fault", name=name, args=args)

    def _add_on(self, track: Track, time: int, **fields: object) -> None:
        self._add(**fields, pid=track.pid, tid=track.tid, ts=time - self._origin)

    def _add(self, **fields: object) -> None:
        self._file.write(f"{self._separator}\n{_encode(fields)}")
        self._separator = ","


_encode = json.JSONEncoder(separators=(",", ":")).encode
