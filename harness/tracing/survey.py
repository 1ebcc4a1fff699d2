"""Reading ahead in all logs: who writes them, and which ranks' calls belong together."""

import collections
import dataclasses
from pathlib import Path

import psutil

from harness._util.text import name_ranks, spans
from harness.tracing import logs
from harness.tracing.events import Slice
from harness.tracing.records import Called, Computed, Job, Launched, Record, Returned, Seat

Channel = tuple[Job, int]
_AT_A_TIME = 500  # records


@dataclasses.dataclass(slots=True)
class Entry:
    """A record that is yet to be drawn, with what later ones have told of it."""

    record: Record
    end: int | None = None  # when an op was computed, or a call returned
    was_refused: bool = False


@dataclasses.dataclass
class Meeting:
    """The members' sides of one call."""

    absent: set[int]
    launched: int = 0  # when the last member had
    sides: list[Slice] = dataclasses.field(default_factory=list)


class Process:
    def __init__(self, first_file: Path) -> None:
        self.reader = logs.Reader(first_file)
        self.seats: list[Seat] = []
        self.start: int | None = None
        self.latest = 0  # the time up to which it has been read
        self.has_exited = False
        self.entries = collections.deque[Entry]()
        self.open_calls: dict[int, list[Entry]] = collections.defaultdict(list)  # by thread
        self.open_ops: dict[tuple[int, int], Entry] = {}  # by stream and tick


class Survey:
    """Matches the ranks' calls across all logs. It keeps only what is yet to be drawn."""

    def __init__(self, folder: str) -> None:
        self.end = 0
        self.meetings: dict[tuple[Channel, int], Meeting] = {}
        self._folder = folder
        self._by_file: dict[Path, Process] = {}
        self._unread: list[Process] = []
        self._takes_any: set[tuple[Job, int]] = set()  # ranks with a recv from any rank
        self._jobs: dict[Job, int] = {}  # their places, in the order of their start

    @property
    def processes(self) -> list[Process]:
        return list(self._by_file.values())

    def look(self, *, is_last: bool) -> None:
        """Find the logs, and count all as unread that may have grown."""
        files = [each for each in logs.first_files(self._folder) if each not in self._by_file]
        self._by_file.update({each: Process(each) for each in files})
        self._unread = [each for each in self._by_file.values() if is_last or not each.has_exited]
        for each in files:
            self._read(self._by_file[each])

    def read_on(self) -> bool:
        """Read some of the log that is furthest behind. False if all have been read."""
        if not self._unread:
            return False
        self._read(min(self._unread, key=lambda each: each.latest))
        return True

    def close(self) -> None:
        """Count the calls in which processes were stopped."""
        for process in self.processes:
            for entry in (each for calls in process.open_calls.values() for each in calls):
                assert isinstance(entry.record, Called)
                self._count(entry.record, entry.record.time)

    def place(self, process: Process) -> tuple[int, int]:
        """Return the place of its first job, from 1, and its rank in that."""
        if any(seat.job not in self._jobs for seat in process.seats):
            for each in sorted(self.processes, key=lambda each: each.start or self.end):
                for seat in each.seats:
                    self._jobs.setdefault(seat.job, len(self._jobs) + 1)
        first = next(iter(process.seats), None)
        return (0, 0) if first is None else (self._jobs[first.job], first.rank)

    def name(self, process: Process) -> str:
        """Call it once all processes have their place."""
        if not process.seats:
            return f"process {process.reader.pid}"
        name = name_ranks({seat.rank for seat in process.seats})
        if len(self._jobs) == 1:
            return name
        jobs = {seat.job for seat in process.seats}
        numbers = {job for job in jobs if isinstance(job, int)}  # which the reports have too
        word = "job" if numbers else "world"
        numbers = numbers or {self._jobs[job] for job in jobs}
        return f"{word}{'s' * (len(numbers) > 1)} {spans(numbers)}, {name}"

    def meeting_of(self, call: Called) -> Meeting | None:
        """None if the call's other sides cannot be found.

        Which message a recv from any rank got is not known, nor then what later ones got.
        """
        if len(set(call.members)) < 2:
            return None
        receiver = {"send": call.members[1], "recv": call.rank}.get(call.name)
        if (call.channel[0], receiver) in self._takes_any:
            return None
        if (key := (call.channel, call.position)) not in self.meetings:
            self.meetings[key] = Meeting(set(call.members))
        return self.meetings[key]

    def _read(self, process: Process) -> None:
        is_alive = psutil.pid_exists(process.reader.pid)
        records = process.reader.read(_AT_A_TIME)
        if len(records) < _AT_A_TIME:
            self._unread.remove(process)
            process.has_exited = not is_alive
        for record in records:
            if isinstance(record, Seat):
                process.seats.append(record)
            else:
                process.start = min(process.start or record.time, record.time)
                process.latest, self.end = record.time, max(self.end, record.time)
                self._take(process, record)

    def _take(self, process: Process, record: Record) -> None:
        match record:
            case Computed(time, stream, tick):
                if entry := process.open_ops.pop((stream, tick), None):
                    entry.end = time
            case Returned(time, thread, was_refused):
                if calls := process.open_calls[thread]:
                    entry = calls.pop()
                    entry.end, entry.was_refused = time, was_refused
                    if isinstance(entry.record, Called) and not was_refused:
                        self._count(entry.record, time)
            case _:
                process.entries.append(entry := Entry(record))
                if isinstance(record, Launched):
                    process.open_ops[record.stream.number, record.tick] = entry
                elif isinstance(record, Called):
                    process.open_calls[record.thread].append(entry)
                    if not record.members:
                        self._takes_any.add((record.channel[0], record.rank))

    def _count(self, call: Called, time: int) -> None:
        if meeting := self.meeting_of(call):
            meeting.absent.discard(call.rank)
            meeting.launched = max(time, meeting.launched)
