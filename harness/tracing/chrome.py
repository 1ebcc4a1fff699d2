"""Drawing the logs of one run as a Chrome trace."""

import bisect
import collections
import itertools
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from harness._util.text import name_ranks, shorten
from harness.tracing import logs
from harness.tracing.events import Events, Slice, Track
from harness.tracing.records import (
    Allocated,
    Called,
    Computed,
    Fault,
    Launched,
    Line,
    Stream,
    Waited,
)
from harness.tracing.survey import Channel, Process, Survey

_NOTE = "Times are the simulator's, or the host's as it made each call. They are not a GPU's."
_LONGEST_REPORT = 20_000

Meetings = dict[tuple[Channel, int], list[Slice]]


def write(path: str | os.PathLike[str], folder: str, verdicts: Sequence[Fault]) -> None:
    """Write the trace to ``path``.

    ``folder`` has the logs, and ``verdicts`` are the faults that the front end has reported.
    """
    survey = Survey(logs.found_in(folder))
    times = [fault.time for fault in verdicts]
    start = min(filter(None, [survey.start, *times]), default=0)
    end = max([survey.end, *times])
    with open(path, "w", encoding="ascii") as file:
        events = Events(file, start, _NOTE)
        run = events.process("run")
        events.slice(events.track(run, "note"), "note", _NOTE, start, end, {})
        if verdicts:
            track = events.track(run, "faults")
            for fault in verdicts:
                _mark(events, track, fault)
        meetings: Meetings = collections.defaultdict(list)
        for process in survey.processes:
            _Drawing(events, survey, process, meetings, end).draw()
        for sides in meetings.values():
            for first, second in itertools.pairwise(sorted(sides, key=lambda side: side.start)):
                events.arrow("collective", first, second)
        events.finish()


class _Op(NamedTuple):
    tick: int
    drawn: Slice
    follows: Mapping[int, int]  # the latest tick of each other stream that it comes after


class _Drawing:
    """One process's tracks."""

    def __init__(
        self, events: Events, survey: Survey, process: Process, meetings: Meetings, end: int
    ) -> None:
        self._events, self._survey, self._process = events, survey, process
        self._meetings, self._end = meetings, end
        self._pid = events.process(survey.name(process))
        self._tracks: dict[Hashable, Track] = {}
        self._ops: dict[int, list[_Op]] = collections.defaultdict(list)  # by stream
        self._latest_call: dict[int, Slice] = {}  # by thread
        self._awaited: dict[Stream | None, Mapping[int, int]] = {}  # for its next op to follow

    def draw(self) -> None:
        process = self._process
        if process.log.has_lost_its_start and process.start is not None:
            text = "Earlier events of this process were dropped"
            self._events.slice(self._track("note"), "note", text, process.start, self._end, {})
        records = list(process.records())
        ends = {(r.stream, r.tick): r.time for _, r in records if isinstance(r, Computed)}
        for place, record in records:
            match record:
                case Called():
                    self._draw_call(record, was_refused=place in process.refused)
                case Launched():
                    self._draw_op(record, ends.get((record.stream.number, record.tick), 0))
                case Waited():
                    self._draw_wait(record)
                case Allocated(time, device, nbytes):
                    self._events.counter(self._pid, f"{device} memory", time, nbytes)
                case Fault():
                    _mark(self._events, self._track("faults"), record)

    def _track(self, name: str, key: Hashable = None) -> Track:
        if (name, key) not in self._tracks:
            self._tracks[name, key] = self._events.track(self._pid, name)
        return self._tracks[name, key]

    def _draw_call(self, call: Called, was_refused: bool) -> None:
        args = {"call": call.text, "bytes": call.nbytes, **_at(call.line)}
        if was_refused:
            name, end = f"{call.name} (refused)", call.time
        elif absent := self._survey.absent_from(call):
            name, end = f"{call.name} (never joined by {name_ranks(absent)})", self._end
        else:
            name, end = call.name, self._survey.launched_by_all(call)
        track = self._track(call.track, call.channel)
        drawn = self._events.slice(track, "collective", name, call.time, end, args)
        self._latest_call[call.thread] = drawn
        if self._survey.can_match(call) and not was_refused:
            self._meetings[call.channel, call.position].append(drawn)

    def _draw_op(self, op: Launched, end: int) -> None:
        # On a group's own stream, it is the call that has just been drawn on the group's track.
        drawn = self._latest_call.get(op.thread) if op.stream.is_collective else None
        if drawn is None:
            track = self._track(op.stream.name, op.stream.number)
            drawn = self._events.slice(track, "op", op.name, op.time, end, _at(op.line))
        self._ops[op.stream.number].append(_Op(op.tick, drawn, self._awaited.get(op.stream, {})))

    def _sources_of(self, wait: Waited) -> list[Slice]:
        """The ops that are new to the waiter, less those that another of them has waited for."""
        known, new = self._awaited.get(wait.stream, {}), {}
        for number, tick in wait.ticks.items():
            ops = self._ops[number]
            count = bisect.bisect_right(ops, tick, key=lambda op: op.tick)
            if count and ops[count - 1].tick > known.get(number, 0):
                new[number] = ops[count - 1]
        self._awaited[wait.stream] = {**known, **{number: op.tick for number, op in new.items()}}
        return [
            op.drawn
            for number, op in new.items()
            if all(other.follows.get(number, 0) < op.tick for other in new.values())
        ]

    def _draw_wait(self, wait: Waited) -> None:
        if not (sources := self._sources_of(wait)):
            return
        stream = wait.stream
        if stream is not None and stream.is_collective:  # a call is about to be launched on it
            target = self._latest_call.get(wait.thread)
        else:
            track = self._track(*(("host",) if stream is None else (stream.name, stream.number)))
            start = max(wait.time, *(source.start + 1 for source in sources))
            target = self._events.slice(track, "wait", "wait", start, start, _at(wait.line))
        for source in sources:
            if target is not None and source.start < target.start:
                self._events.arrow("wait", source, target)


def _mark(events: Events, track: Track, fault: Fault) -> None:
    events.mark(track, fault.name, fault.time, {"report": shorten(fault.text, _LONGEST_REPORT)})


def _at(line: Line) -> dict[str, str]:
    return {} if line is None else {"line": f"{line[0]}:{line[1]}"}
