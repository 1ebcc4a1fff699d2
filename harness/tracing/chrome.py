"""Drawing the logs of one run as a Chrome trace."""

import bisect
import collections
import itertools
import os
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from harness._util.text import name_ranks, shorten
from harness.tracing.events import Events, Slice, Track
from harness.tracing.records import Allocated, Called, Fault, Launched, Line, Stream, Waited, now
from harness.tracing.survey import Entry, Meeting, Process, Survey

_NOTE = "Times are the simulator's, or the host's as it made each call. They are not a GPU's."
_LONGEST_REPORT = 20_000
# How many records may pile up behind one, before it is drawn without what it waits for.
_BEHIND_AN_OP, _BEHIND_A_CALL = 1000, 100_000
_KEPT_OPS = 2000  # of each stream, for a wait's arrow to start from
_QUIET = 1_000_000  # microseconds, after which a process's last records are drawn as they are
_SAVE_AFTER = 5000  # records


def write(path: str | os.PathLike[str], folder: str, verdicts: Sequence[Fault]) -> None:
    """Write the trace of a run that is over."""
    Trace(path, folder).finish(verdicts)


class Trace:
    """Draws the logs in ``folder`` into ``path``, in memory that does not grow with them."""

    def __init__(self, path: str | os.PathLike[str], folder: str) -> None:
        self._survey = Survey(folder)
        self._events = Events(path, now(), _NOTE)
        self._run = self._events.process()
        self._note = self._events.track(self._run, "note")
        self._drawings: dict[Process, _Drawing] = {}
        self._has_looked = False
        self._unsaved = 0
        self._error: OSError | None = None

    def catch_up(self, seconds: float) -> bool:
        """Draw for about that long while the run goes on. Return whether all is drawn."""
        give_up, self._has_looked = time.monotonic() + seconds, True
        self._survey.look(is_last=False)
        while (has_more := self._survey.read_on()) and time.monotonic() < give_up:
            self._draw()
        self._draw(quiet_since=0 if has_more else now() - _QUIET)
        if self._unsaved:
            self._save()
        return not has_more

    def finish(self, verdicts: Sequence[Fault]) -> None:
        """Draw the rest, and the faults that the front end has reported. It may raise OSError."""
        survey, events, times = self._survey, self._events, [fault.time for fault in verdicts]
        survey.look(is_last=True)
        if not self._has_looked:
            starts = filter(None, [*(each.start for each in survey.processes), *times])
            events.origin = min(starts, default=0)
        if verdicts:
            track = events.track(self._run, "faults")
            for fault in verdicts:
                _mark(events, track, fault)
        while survey.read_on():
            self._draw()
        survey.close()
        survey.end = max([survey.end, *times])
        self._draw(is_last=True)
        for meeting in survey.meetings.values():
            _join(events, meeting)
        self._save(is_last=True)
        if self._error is not None:
            raise self._error

    def _draw(self, quiet_since: int = 0, is_last: bool = False) -> None:
        for process in self._survey.processes:
            is_quiet = process.latest < quiet_since
            if process not in self._drawings:  # its number should follow from its rank
                is_long = len(process.entries) > _BEHIND_AN_OP
                if not (process.seats or is_long or is_quiet or is_last):
                    continue
                self._drawings[process] = _Drawing(self._events, self._survey, process)
            self._unsaved += self._drawings[process].draw(is_quiet, is_last)
        if self._unsaved > _SAVE_AFTER:
            self._save()

    def _save(self, is_last: bool = False) -> None:
        survey, events, self._unsaved = self._survey, self._events, 0
        try:
            with events.saving(is_last=is_last):
                self._note.busy_until = 0
                events.slice(self._note, "note", _NOTE, events.origin, survey.end, {})
                events.name_process(self._run, "run", 0)
                for place, process in enumerate(sorted(self._drawings, key=survey.place), start=1):
                    events.name_process(self._drawings[process].pid, survey.name(process), place)
        except OSError as error:  # the logs are still read, or they would fill the disk
            self._error = self._error or error
            events.abandon()


class _Op(NamedTuple):
    tick: int
    drawn: Slice
    follows: Mapping[int, int]  # the latest tick of each other stream that it comes after


class _Drawing:
    """One process's tracks."""

    def __init__(self, events: Events, survey: Survey, process: Process) -> None:
        self._events, self._survey, self._process = events, survey, process
        self.pid = events.process(*survey.place(process))
        self._tracks: dict[Hashable, Track] = {}
        self._ops: dict[int, list[_Op]] = collections.defaultdict(list)  # by stream
        self._latest_call: dict[int, Slice] = {}  # by thread
        self._awaited: dict[Stream | None, Mapping[int, int]] = {}  # for its next op to follow

    def draw(self, is_quiet: bool, is_last: bool) -> int:
        """Draw the records of which enough is known, and count them."""
        entries = self._process.entries
        count = len(entries)
        while entries and (is_last or self._is_ready(entries[0], len(entries) - 1, is_quiet)):
            entry = entries.popleft()
            match record := entry.record:
                case Called():
                    self._draw_call(record, entry.was_refused, is_last)
                case Launched():
                    self._process.open_ops.pop((record.stream.number, record.tick), None)
                    self._draw_op(record, entry.end or 0)
                case Waited():
                    self._draw_wait(record)
                case Allocated(time, device, nbytes):
                    self._events.counter(self.pid, f"{device} memory", time, nbytes)
                case Fault():
                    _mark(self._events, self._track("faults"), record)
        return count - len(entries)

    def _is_ready(self, entry: Entry, behind: int, is_quiet: bool) -> bool:
        if isinstance(entry.record, Launched):  # not every launch is computed
            return entry.end is not None or behind > (0 if is_quiet else _BEHIND_AN_OP)
        if not isinstance(entry.record, Called) or entry.was_refused or behind > _BEHIND_A_CALL:
            return True
        if entry.end is None:
            return False
        return (meeting := self._survey.meeting_of(entry.record)) is None or not meeting.absent

    def _track(self, name: str, key: Hashable = None) -> Track:
        if (name, key) not in self._tracks:
            self._tracks[name, key] = self._events.track(self.pid, name)
        return self._tracks[name, key]

    def _draw_call(self, call: Called, was_refused: bool, is_last: bool) -> None:
        args = {"call": call.text, "bytes": call.nbytes, **_at(call.line)}
        meeting = None if was_refused else self._survey.meeting_of(call)
        name, end = call.name + " (refused)" * was_refused, meeting.launched if meeting else 0
        if meeting and meeting.absent and is_last:
            name, end = f"{name} (never joined by {name_ranks(meeting.absent)})", self._survey.end
        track = self._track(call.track, call.channel)
        drawn = self._events.slice(track, "collective", name, call.time, end, args)
        self._latest_call[call.thread] = drawn
        if meeting:
            meeting.sides.append(drawn)
            if len(meeting.sides) == len(call.members):
                _join(self._events, self._survey.meetings.pop((call.channel, call.position)))

    def _draw_op(self, op: Launched, end: int) -> None:
        # On a group's own stream, it is the call that has just been drawn on the group's track.
        drawn = self._latest_call.get(op.thread) if op.stream.is_collective else None
        if drawn is None:
            track = self._track(op.stream.name, op.stream.number)
            drawn = self._events.slice(track, "op", op.name, op.time, end, _at(op.line))
        ops = self._ops[op.stream.number]
        ops.append(_Op(op.tick, drawn, self._awaited.get(op.stream, {})))
        if len(ops) > 2 * _KEPT_OPS:
            del ops[:_KEPT_OPS]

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


def _join(events: Events, meeting: Meeting) -> None:
    for first, second in itertools.pairwise(sorted(meeting.sides, key=lambda side: side.start)):
        events.arrow("collective", first, second)


def _mark(events: Events, track: Track, fault: Fault) -> None:
    events.mark(track, fault.name, fault.time, {"report": shorten(fault.text, _LONGEST_REPORT)})


def _at(line: Line) -> dict[str, str]:
    return {} if line is None else {"line": f"{line[0]}:{line[1]}"}
