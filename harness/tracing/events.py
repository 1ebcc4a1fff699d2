"""Chrome's trace event format, as far as it is used here."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

START = '{"otherData": {"times": '
_END = b"\n]}\n"
_FIRST_OF_JOBS, _MOST_RANKS = 1_000_000, 20_000  # above the numbers of tracks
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
    """Adds events to a file. The format leaves their sorting to the viewer."""

    def __init__(self, path: str | os.PathLike[str], origin: int, note: str) -> None:
        self.origin = origin
        self._path = path
        self._file: BinaryIO | None = None
        self._numbers = itertools.count(1)
        self._pids: set[int] = set()
        self._arrows = itertools.count(1)
        self._unsaved = [f'{START}{_encode(note)}}}, "traceEvents": [']
        self._separator = ""
        self._ending_bytes = 0

    @contextlib.contextmanager
    def saving(self, *, is_last: bool) -> Iterator[None]:
        """Write the events so far, and those of the block, which the next save replaces.

        So the file is whole after each save, unless it is a pipe.
        """
        kept, self._unsaved = "".join(self._unsaved).encode(), []
        yield
        ending, self._unsaved = "".join(self._unsaved).encode(), []
        file = self._file = self._file or open(self._path, "wb")  # noqa: SIM115
        if file.closed:  # after an error
            return
        if is_last or file.seekable():
            ending = ending.ljust(self._ending_bytes) + _END
            self._ending_bytes = len(ending) - len(_END)
            kept += ending
        file.write(kept)
        if is_last:
            file.close()
        elif file.seekable():
            file.seek(-len(ending), os.SEEK_CUR)

    def abandon(self) -> None:
        """Close the file after an error."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()

    def process(self, job: int = 0, rank: int = 0) -> int:
        """Number a process, so that viewers list it by its job, from 1, and its rank."""
        pid = _FIRST_OF_JOBS + job * _MOST_RANKS + rank if job else next(self._numbers)
        while pid in self._pids:
            pid += 1
        self._pids.add(pid)
        return pid

    def name_process(self, pid: int, name: str, place: int) -> None:
        self._add(ph="M", name="process_name", pid=pid, args={"name": name})
        self._add(ph="M", name="process_sort_index", pid=pid, args={"sort_index": place})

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
        self._add(ph="C", name=name, pid=pid, ts=time - self.origin, args={"bytes": nbytes})

    def mark(self, track: Track, name: str, time: int, args: Mapping[str, object]) -> None:
        self._add_on(track, time, ph="i", s="t", cat="fault", name=name, args=args)

    def _add_on(self, track: Track, time: int, **fields: object) -> None:
        self._add(**fields, pid=track.pid, tid=track.tid, ts=time - self.origin)

    def _add(self, **fields: object) -> None:
        self._unsaved.append(f"{self._separator}\n{_encode(fields)}")
        self._separator = ","


_encode = json.JSONEncoder(separators=(",", ":")).encode
