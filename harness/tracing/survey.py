"""A first reading of all logs: who wrote them, and which ranks' calls belong together."""

import collections
import dataclasses
from collections.abc import Iterator

from harness._util.text import name_ranks, spans
from harness.tracing.logs import Written
from harness.tracing.records import Called, Job, Record, Returned, Seat

Channel = tuple[Job, int]


@dataclasses.dataclass
class Process:
    log: Written
    seats: list[Seat] = dataclasses.field(default_factory=list)
    start: int | None = None
    refused: set[int] = dataclasses.field(default_factory=set)  # calls, by their place in the log
    length: int = 0

    def records(self) -> Iterator[tuple[int, Record]]:
        """Yield the records that were surveyed.

        A process that has outlived the run may add more.
        """
        return zip(range(self.length), self.log.records(), strict=False)


class Survey:
    """Matches the ranks' calls across all logs.

    It keeps only the calls, so that a run with many processes need not fit in memory.
    """

    def __init__(self, logs: list[Written]) -> None:
        self.end = 0
        self._launched: dict[tuple[Channel, int], int] = {}  # when the last member had
        self._counts: dict[tuple[Channel, int], int] = {}  # by channel and rank
        self._takes_any: set[tuple[Job, int]] = set()  # ranks with a recv from any rank
        self._forgetful: set[Seat] = set()
        processes = [self._read(log) for log in logs]
        self.start = min((each.start for each in processes if each.start is not None), default=0)
        processes.sort(key=lambda each: each.start or self.end)
        jobs = dict.fromkeys(seat.job for each in processes for seat in each.seats)
        self._jobs = {job: place for place, job in enumerate(jobs, start=1)}
        self.processes = sorted(processes, key=self._place)

    def name(self, process: Process) -> str:
        if not process.seats:
            return f"process {process.log.pid}"
        name = name_ranks({seat.rank for seat in process.seats})
        if len(self._jobs) == 1:
            return name
        jobs = {seat.job for seat in process.seats}
        numbers = {job for job in jobs if isinstance(job, int)}  # which the reports have too
        word = "job" if numbers else "world"
        numbers = numbers or {self._jobs[job] for job in jobs}
        return f"{word}{'s' * (len(numbers) > 1)} {spans(numbers)}, {name}"

    def can_match(self, call: Called) -> bool:
        """Whether the call's other sides can be found.

        Which message a recv from any rank got is not known, nor then what later ones got.
        """
        if len(call.members) < 2:
            return False
        receiver = {"send": call.members[1], "recv": call.rank}.get(call.name)
        return (call.channel[0], receiver) not in self._takes_any

    def absent_from(self, call: Called) -> list[int]:
        """The members that are known never to have made their side of it."""

        def is_absent(rank: int) -> bool:
            if (count := self._counts.get((call.channel, rank))) is None:
                return Seat(call.channel[0], rank) not in self._forgetful
            return count <= call.position

        return [*filter(is_absent, call.members)] if self.can_match(call) else []

    def launched_by_all(self, call: Called) -> int:
        return self._launched[call.channel, call.position] if self.can_match(call) else call.time

    def _place(self, process: Process) -> tuple[int, int]:
        first = next(iter(process.seats), None)
        return (0, 0) if first is None else (self._jobs[first.job], first.rank)

    def _read(self, log: Written) -> Process:
        process = Process(log)
        open_calls: dict[int, list[tuple[int, Called]]] = collections.defaultdict(list)
        for place, record in enumerate(log.records()):
            process.length += 1
            if isinstance(record, Seat):
                process.seats.append(record)
                continue
            process.start = min(process.start or record.time, record.time)
            self.end = max(self.end, record.time)
            if isinstance(record, Called):
                open_calls[record.thread].append((place, record))
            elif isinstance(record, Returned) and open_calls[record.thread]:
                called_at, call = open_calls[record.thread].pop()
                if record.was_refused:
                    process.refused.add(called_at)
                else:
                    self._count(call, record.time)
        for calls in open_calls.values():  # in which it was stopped
            for _, call in calls:
                self._count(call, call.time)
        if log.has_lost_its_start:
            self._forgetful.update(process.seats)
        return process

    def _count(self, call: Called, time: int) -> None:
        if not call.members:
            self._takes_any.add((call.channel[0], call.rank))
        meeting, side = (call.channel, call.position), (call.channel, call.rank)
        self._launched[meeting] = max(time, self._launched.get(meeting, 0))
        self._counts[side] = max(call.position + 1, self._counts.get(side, 0))
