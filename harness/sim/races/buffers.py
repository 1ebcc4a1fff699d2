"""What has touched one block of memory, and whether one more access, or its free, is in order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.sim.races import regions
from harness.sim.races.archive import Archive
from harness.sim.races.clocks import Clock, Op, Timeline, join
from harness.sim.races.regions import Picked, Region, View

Log = dict[Region, Op]  # one stream's latest op on each region
_MOST_PICKED = 256
_MOST_LISTED = 32  # of one stream's reads or writes, in a buffer that several streams use


class Access(NamedTuple):
    """An earlier use of a buffer."""

    op: Op
    verb: str  # "reads", "writes", or "allocates" memory that earlier work may still be using


class Buffer:
    """One allocation. It belongs to the pool of the stream that made it."""

    # Most buffers never meet a second stream, and so never get these.
    holders: tuple[Op, ...] = ()  # collectives, which put off its free
    is_freed = False  # but for its holders
    is_autograds = False  # made in a backward pass that changes streams
    awaited: tuple[Any, ...] = ()  # the functional collectives whose result it is
    promised: Clock | None = None  # the event of the latest future whose value it is
    _recorded: frozenset[Timeline] = frozenset()
    _others: dict[Timeline, tuple[Log, Log]] | None = None
    _archives: dict[tuple[Timeline, str, int], Archive] | None = None  # by verb and element size
    limit = 64  # of a log's length, after which it is pruned

    def __init__(self, made: Op, is_written: bool) -> None:
        self.made = made
        self.is_written = is_written  # by the op that made it
        self.only: Timeline | None = made.timeline
        """Its own stream, until another touches it. That one need only add to the logs."""
        self.reads: Log = {}
        self.writes: Log = {}

    def conflict(
        self, region: Region, is_write: bool, clock: Clock, on: Timeline | None = None
    ) -> Access | None:
        """An access that may run after, or during, one ``on`` a stream or else by the host."""
        for timeline, (reads, writes) in self._logs():
            if timeline is on:
                continue
            known = max(timeline.settled, clock.get(timeline, 0))
            for log, verb in ((writes, "writes"), (reads, "reads"))[: 1 + is_write]:
                for earlier, op in reversed(tuple(log.items())):
                    if op.tick > known and regions.overlap(earlier, region):
                        return Access(op, verb)
        for (timeline, verb, _), archive in (self._archives or {}).items():
            if timeline is not on and (is_write or verb == "writes"):
                known = max(timeline.settled, clock.get(timeline, 0))
                if (old := archive.after(known, region)) is not None:
                    return Access(old, verb)
        made = self.made
        if made.timeline is on or not regions.overlap(region, region):  # which is empty
            return None
        if self.is_written:
            return None if made.is_before(clock) else Access(made, "writes")
        if is_write:  # over what the block held before, on which its stream may still be working
            known_here = clock if on is None else {**clock, on: on.now}
            if join(known_here, made.end()) is not known_here:
                return Access(made, "allocates")
        return None

    def add(self, region: Region, is_write: bool, op: Op) -> None:
        if op.timeline is self.made.timeline:
            logs = self.reads, self.writes
        else:
            self.only = None
            self._others = self._others or {}
            logs = self._others.setdefault(op.timeline, ({}, {}))
        log = logs[is_write]
        log[region] = op
        if len(log) > self.limit:
            self.prune(log)
            if self._others and len(log) > _MOST_LISTED:
                self._archive(log, "writes" if is_write else "reads")

    def _archive(self, log: Log, verb: str) -> None:
        self._archives = archives = self._archives or {}
        for region, op in tuple(log.items()):
            key = op.timeline, verb, regions.view_of(region)[3].itemsize
            if key not in archives:
                archives[key] = Archive(op.timeline, key[2])
            archives[key].add(region, op)
        log.clear()
        self.limit = Buffer.limit

    def prune(self, log: Log) -> None:
        """Keep memory flat in a loop that takes a new view, or new indexes, at each step."""
        for region, op in tuple(log.items()):
            if op.tick <= op.timeline.finished:
                log.pop(region, None)
        picked = [region for region in tuple(log) if isinstance(region, Picked)]
        for region in picked[:-_MOST_PICKED]:  # from now on it counts as all of its view
            latest = log.pop(region)
            if latest.tick > log.setdefault(region.view, latest).tick:
                log[region.view] = latest
        self.limit = max(self.limit, 2 * len(log))

    def hold(self, op: Op) -> None:
        """Of the collectives on one stream, the latest stands for those before it."""
        self.holders = (*(each for each in self.holders if each.timeline is not op.timeline), op)

    def record_stream(self, timeline: Timeline) -> None:
        self._recorded |= {timeline}

    def still_in_use(self, hosts_clock: Clock) -> list[Access]:
        """If it is freed now: what may run after its pool has given the memory out again."""
        safe = hosts_clock
        for timeline in (self.made.timeline, *self._recorded):
            safe = join(safe, timeline.record())
        archived = [
            Access(archive.latest, verb)
            for (_, verb, _), archive in (self._archives or {}).items()
            if archive.latest is not None and not archive.latest.is_before(safe)
        ]
        return archived + [
            Access(op, verb)
            for _, logs in self._logs()
            for log, verb in zip(logs, ("reads", "writes"), strict=True)
            for region, op in tuple(log.items())
            if not op.is_before(safe) and regions.overlap(region, region)
        ]

    def unfinished_reads(self) -> list[tuple[View, Op]]:
        return [
            (regions.view_of(region), op)
            for timeline, (reads, _) in self._logs()
            for region, op in tuple(reads.items())
            if op.tick > timeline.finished
        ]

    def _logs(self) -> Iterator[tuple[Timeline, tuple[Log, Log]]]:
        if self._others:
            yield from tuple(self._others.items())
        yield self.made.timeline, (self.reads, self.writes)
