"""What has touched one block of memory, and whether one more access, or its free, is in order."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from harness._util import regions
from harness._util.regions import Atomic, Picked, Region, View
from harness.sim.machine.clocks import NOTHING, Clock, Launch, Stream, join
from harness.sim.races.archive import Archive
from harness.stand_ins import state

Log = dict[Region, Launch]  # one stream's latest op on each region
_MOST_PICKED = 256
_ATOMICALLY = "atomically changes"
_MOST_LISTED = 32  # of one stream's reads or writes, in a buffer that several streams use


class Access(NamedTuple):
    """An earlier use of a buffer."""

    launch: Launch
    verb: str  # "reads", "writes", or "allocates" memory that earlier work may still be using


class Buffer:
    """One allocation. It belongs to the pool of the stream that made it."""

    # Most buffers never meet a second stream, and so never get these.
    holders: tuple[Launch, ...] = ()  # collectives, which put off its free
    has_array = False  # whether NumPy can write to it
    is_freed = False  # but for its holders
    may_reuse: Sequence[Any] = ()  # the early frees whose memory it may have got
    _recorded: frozenset[Stream] = frozenset()
    _others: dict[Stream, tuple[Log, Log]] | None = None
    _archives: dict[tuple[Stream, str, int], Archive] | None = None  # by verb and element size
    limit = 64  # of a log's length, after which it is pruned

    def __init__(self, made: Launch, is_written: bool) -> None:
        self.made = made
        self.is_written = is_written  # by the op that made it
        self.only: Stream | None = made.stream
        """Its own stream, until another touches it. That one need only add to the logs."""
        self.reads: Log = {}
        self.writes: Log = {}

    def conflict(
        self, region: Region, is_write: bool, clock: Clock, on: Stream | None = None
    ) -> Access | None:
        """An access that may run after, or during, one ``on`` a stream or else by the host."""
        is_atomic = type(region) is Atomic
        for stream, (reads, writes) in self._logs():
            if stream is on:
                continue
            known = max(stream.settled, clock.get(stream, 0))
            for log, verb in ((writes, "writes"), (reads, "reads"))[: 1 + is_write]:
                for earlier, launch in reversed(tuple(log.items())):
                    may_conflict = not (is_atomic and type(earlier) is Atomic)
                    if launch.tick > known and may_conflict and regions.overlap(earlier, region):
                        return Access(launch, verb)
        for (stream, verb, _), archive in (self._archives or {}).items():
            may_conflict = {"reads": is_write, _ATOMICALLY: not is_atomic}.get(verb, True)
            if stream is not on and may_conflict:
                known = max(stream.settled, clock.get(stream, 0))
                if (old := archive.after(known, region)) is not None:
                    return Access(old, verb)
        made = self.made
        if made.stream is on or not regions.overlap(region, region):  # which is empty
            return None
        if self.is_written:
            return None if made.is_before(clock) else Access(made, "writes")
        if is_write:  # over what the block held before, on which its stream may still be working
            known_here = clock if on is None else {**clock, on: on.now}
            if join(known_here, made.end()) is not known_here:
                return Access(made, "allocates")
        return None

    def add(self, region: Region, is_write: bool, launch: Launch) -> None:
        if launch.stream is self.made.stream:
            logs = self.reads, self.writes
        else:
            self.only = None
            self._others = self._others or {}
            logs = self._others.setdefault(launch.stream, ({}, {}))
        log = logs[is_write]
        log[region] = launch
        if len(log) > self.limit:
            self.prune(log)
            # An archive has a word for each element, which shapes_only cannot afford.
            if self._others and len(log) > _MOST_LISTED and not state.is_on:
                self._archive(log, "writes" if is_write else "reads")

    def _archive(self, log: Log, verb: str) -> None:
        self._archives = archives = self._archives or {}
        for region, launch in tuple(log.items()):
            how = _ATOMICALLY if type(region) is Atomic else verb
            key = launch.stream, how, regions.view_of(region)[3].itemsize
            if key not in archives:
                archives[key] = Archive(launch.stream, key[2])
            archives[key].add(region, launch)
        log.clear()
        self.limit = Buffer.limit

    def prune(self, log: Log) -> None:
        """Shorten the log, so that memory stays flat in a loop that takes new views."""
        for region, launch in tuple(log.items()):
            if launch.tick <= launch.stream.finished:
                log.pop(region, None)
        picked = [region for region in tuple(log) if isinstance(region, Picked)]
        for region in picked[:-_MOST_PICKED]:  # from now on it counts as all of its view
            latest = log.pop(region)
            if latest.tick > log.setdefault(region.view, latest).tick:
                log[region.view] = latest
        self.limit = max(self.limit, 2 * len(log))

    def hold(self, launch: Launch) -> None:
        """Note a collective that holds it. On one stream the latest stands for the earlier."""
        self.holders = (
            *(each for each in self.holders if each.stream is not launch.stream),
            launch,
        )

    def record_stream(self, stream: Stream) -> None:
        self._recorded |= {stream}

    def still_in_use(self, hosts_clock: Clock) -> list[Access]:
        """Find what may run after its pool has given the memory out again, if freed now."""
        safe = hosts_clock
        for stream in (self.made.stream, *self._recorded):
            safe = join(safe, stream.clock())
        archived = [
            Access(archive.latest, verb)
            for (_, verb, _), archive in (self._archives or {}).items()
            if archive.latest is not None and not archive.latest.is_before(safe)
        ]
        return archived + [
            Access(launch, verb)
            for _, logs in self._logs()
            for log, verb in zip(logs, ("reads", "writes"), strict=True)
            for region, launch in tuple(log.items())
            if not launch.is_before(safe) and regions.overlap(region, region)
        ]

    def unfinished_reads(self) -> list[tuple[View, Launch]]:
        return [
            (regions.view_of(region), launch)
            for stream, (reads, _) in self._logs()
            for region, launch in tuple(reads.items())
            if launch.tick > stream.finished
        ]

    def _logs(self) -> Iterator[tuple[Stream, tuple[Log, Log]]]:
        if self._others:
            yield from tuple(self._others.items())
        yield self.made.stream, (self.reads, self.writes)


def buffer_of(block: Any, stream: Stream, name: str = "an earlier op") -> Buffer:
    """The record of a block. One that was made unseen counts as made long ago, on ``stream``."""
    if block.history is None:
        block.history = Buffer(Launch(stream, 0, name, block.made_at, NOTHING), True)
    buffer: Buffer = block.history
    return buffer
