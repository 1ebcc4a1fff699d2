"""Judging the order of the ranks' NCCL calls, from the logs in their pages.

It needs only the ledger and the ranks' ``LogSegment`` notices, whoever started the ranks.
"""

import warnings
from collections.abc import Collection, Sequence

from harness.collectives import launches
from harness.collectives.in_driver import order_reports
from harness.collectives.launches import GROUP_ORDER, P2P_ORDER, Launch
from harness.collectives.ledger import Page
from harness.collectives.messages import LogSegment
from harness.collectives.replay import Replay, Wait
from harness.errors import CollectiveWarning, Deadlock

# A run is judged at its end, so that the verdict is the same each time. One that piles up more
# launches than this is judged earlier, since behind a cycle they would fill the memory.
_BACKLOG = 20_000


class _Epoch:
    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.read = [(0, 0)] * size  # by rank: the segment of its log, and the offset in that
        self.replay = Replay()
        # The collectives again, with each thread's in a single queue. It gets through only if one
        # order of all collectives suits every rank.
        self.one_by_one: Replay | None = Replay()
        self.opposite_orders: list[Wait] = []
        self.most_backlog = _BACKLOG
        self.is_on_hardware = False


class OrderWatch:
    """Replays the launches in one ledger's logs, to find an order that would hang on NCCL.

    A test's calls span several tasks, so it outlives their monitors.
    """

    def __init__(self, pages: Sequence[Page]) -> None:
        self._pages = pages
        self._epoch = _Epoch(0, len(pages))

    def take(self, rank: int, segment: LogSegment) -> None:
        if segment.epoch == self._pages[rank].epoch:
            epoch = self._enter(segment.epoch)
            self._replay(rank, segment.data[epoch.read[rank][1] :])
            epoch.read[rank] = segment.number + 1, 0

    def check(self, allowed: Collection[str], is_still: bool) -> Deadlock | None:
        """Look for a deadlock while the ranks run.

        ``is_still`` says that none has made a call for a while.
        """
        if is_still:
            self._catch_up()
        epoch = self._epoch
        if is_still and epoch.is_on_hardware:  # where a cycle really hangs, so there is no end
            return self.deadlock(allowed, looks_ahead=True)
        if self._backlog() > epoch.most_backlog:
            found = self.deadlock(allowed)
            self._compare_orders()
            epoch.most_backlog = _BACKLOG + 2 * self._backlog()
            return found
        return None

    def deadlock(self, allowed: Collection[str], looks_ahead: bool = False) -> Deadlock | None:
        """The report of a cycle among the calls so far. For ``looks_ahead``, see ``Replay``."""
        cycle = self._cycle(allowed, looks_ahead)
        return order_reports.deadlock(cycle, _hazard_of(cycle)) if cycle else None

    def explain(self, stuck: Collection[int], allowed: Collection[str]) -> str:
        """What NCCL would do, for ranks that are already known to wait for each other."""
        cycle = self._cycle(allowed, looks_ahead=True)
        return order_reports.real_hang({rank: self._pages[rank] for rank in sorted(stuck)}, cycle)

    def conclude(self, allowed: Collection[str]) -> Deadlock | None:
        """Judge the order, once all calls are made and the ledger shows that they match."""
        if found := self.deadlock(allowed):
            return found
        epoch = self._epoch
        if epoch.replay.backlog and P2P_ORDER not in allowed:
            waits = [each for each in epoch.replay.unanswered() if each.call.is_point_to_point]
            if waits:
                return order_reports.never_met(waits, P2P_ORDER)
        self._compare_orders()
        cycle, epoch.opposite_orders = epoch.opposite_orders, []
        if cycle and GROUP_ORDER not in allowed:
            text = order_reports.opposite_orders(cycle, GROUP_ORDER)
            warnings.warn_explicit(text, CollectiveWarning, *(cycle[0].call.line or ("<torch>", 0)))
        return None

    def _cycle(self, allowed: Collection[str], looks_ahead: bool) -> list[Wait]:
        self._catch_up()
        replay = self._epoch.replay
        looks_ahead = looks_ahead and not any(page.has_timed_wait for page in self._pages)
        while replay.backlog and (cycle := replay.cycle(looks_ahead)):
            if _hazard_of(cycle) not in allowed:
                return cycle
            replay.let_through(cycle)
        return []

    def _compare_orders(self) -> None:
        epoch = self._epoch
        if epoch.one_by_one and epoch.one_by_one.backlog and (cycle := epoch.one_by_one.cycle()):
            epoch.opposite_orders, epoch.one_by_one = cycle, None  # one warning is enough

    def _backlog(self) -> int:
        return sum(each.backlog for each in (self._epoch.replay, self._epoch.one_by_one) if each)

    def _enter(self, number: int) -> _Epoch:
        if number != self._epoch.number:
            self._epoch = _Epoch(number, len(self._pages))
        return self._epoch

    def _catch_up(self) -> None:
        """Take what the ranks have logged and not yet sent."""
        numbers = {page.epoch for page in self._pages}
        epoch = self._enter(numbers.pop()) if len(numbers) == 1 else self._epoch
        for rank, page in enumerate(self._pages):
            segment, offset = epoch.read[rank]
            if data := page.read_log(epoch.number, segment, offset):
                epoch.read[rank] = segment, offset + len(data)
                self._replay(rank, data)

    def _replay(self, rank: int, data: bytes) -> None:
        epoch = self._epoch
        for launch in launches.decode(data):
            epoch.is_on_hardware |= not launch.is_simulated
            epoch.replay.add(rank, launch)
            if epoch.one_by_one is not None and (alone := _collectives_in(launch)):
                epoch.one_by_one.add(rank, alone)


def _collectives_in(launch: Launch) -> Launch | None:
    """Return the launch with only its collectives.

    Messages are left out: pipelines order those of different communicators as they like.
    """
    kind, thread, _, communicator, _, parts, is_simulated = launch
    parts = tuple([part for part in parts if part.is_collective])
    return Launch(kind, thread, thread, communicator, (), parts, is_simulated) if parts else None


def _hazard_of(cycle: Sequence[Wait]) -> str:
    return P2P_ORDER if any(wait.call.is_point_to_point for wait in cycle) else GROUP_ORDER
