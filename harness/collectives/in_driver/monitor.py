"""The driver's watch over one task's collectives."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from harness.collectives import deadlocks
from harness.collectives.calls import NEW_GROUP, SEND, Call
from harness.collectives.deadlocks import Need
from harness.collectives.in_driver import reports
from harness.collectives.in_driver.order import OrderWatch
from harness.collectives.ledger import Page, Peers
from harness.collectives.messages import (
    BufferChanged,
    CallTensors,
    Disagreed,
    LedgerRead,
    LedgerWrite,
    LogSegment,
    Traffic,
)

# How long the other members get to add their rows to a report.
_LATECOMER_SECONDS = 0.3
_LONGEST_PROBE_PAUSE = 1.0
_STILL_SECONDS = 0.5


class RankStates(NamedTuple):
    running: Collection[int]
    gathering: Collection[int]
    failed: Collection[int]  # ended, but did not return


class Stranded(NamedTuple):
    """Ranks that wait for one that failed or skipped. That is an effect, not a deadlock."""

    ranks: list[int]
    in_new_group: list[int]  # closing connections will not free these


# Given ranks, and those of them that are not known to wait: are all of them provably blocked?
Probe = Callable[[Collection[int], Collection[int]], bool]


class Monitor:
    """Reads the ledger for one task, in the driver. The supervisor asks it for its findings."""

    def __init__(
        self, pages: Sequence[Page], allowed_hazards: Sequence[str], order: OrderWatch | None = None
    ) -> None:
        """Watch these pages.

        Where an epoch has several tasks, give their monitors one ``order``.
        """
        self._order = order or OrderWatch(pages)
        self.wrong_result: Exception | None = None
        self._pages = pages
        self._allowed_hazards = allowed_hazards
        self._mismatch: tuple[float, Sequence[int], int, int, str] | None = None
        self._tensors: dict[tuple[int, int], dict[int, CallTensors]] = {}
        self._own_messages: dict[int, list[CallTensors]] = {}  # by channel
        self._progress: list[object] = [None] * len(pages)
        self._moved_at = time.monotonic()
        self._suspected_at = 0.0
        self._next_probe = 0.0
        self._probe_pause = 0.02

    @property
    def is_on(self) -> bool:
        return all(page.is_on for page in self._pages)

    def may_be_waiting(self, rank: int) -> bool:
        is_known_to = self._pages[rank].is_waiting
        return is_known_to or not self.is_on or bool(deadlocks.unanswered(self._pages, rank))

    def handlers(self) -> dict[type, Callable[[int, Any], object]]:
        """For the messages of the ranks' half."""
        return {
            Disagreed: self._note_mismatch,
            BufferChanged: self._note_changed_buffer,
            CallTensors: self._verify,
            LogSegment: self._order.take,
            LedgerWrite: lambda rank, write: write.method(self._pages[rank], *write.args),
            LedgerRead: lambda rank, read: read.method(Peers(self._pages), *read.args),
        }

    def _note_mismatch(self, rank: int, told: Disagreed) -> None:
        seen = time.monotonic(), told.call.members(rank), told.channel, told.position, told.subject
        self._mismatch = self._mismatch or seen

    def _note_changed_buffer(self, rank: int, told: BufferChanged) -> None:
        self.wrong_result = self.wrong_result or _changed_buffer(rank, told.call)

    def mismatch(self, running: Collection[int]) -> Exception | None:
        """The report of a mismatch, once no more members can be expected to arrive at it."""
        if self._mismatch is None:
            return None
        seen_at, members, channel, position, subject = self._mismatch
        is_complete = all(
            m not in running or self._pages[m].count(channel) > position for m in members
        )
        if is_complete or time.monotonic() > seen_at + _LATECOMER_SECONDS:
            return reports.mismatch(self._pages, members, channel, position, subject)
        return None

    def check(self, states: RankStates, probe: Probe) -> Exception | Stranded | None:
        if self._mismatch is not None:
            return self.mismatch(states.running)
        pages = self._pages
        before, self._progress = self._progress, [page.progress() for page in pages]
        if not self.is_on or len({page.epoch for page in pages}) > 1:
            return None
        now = time.monotonic()
        is_still = before == self._progress and now > self._moved_at + _STILL_SECONDS
        if is_still or before != self._progress:
            self._moved_at = now
        if cycle := self._order.check(self._allowed_hazards, is_still):
            return cycle
        # Only to save work: a rank that is making calls is not stuck.
        still = [rank for rank in states.running if before[rank] == self._progress[rank]]
        needs = {rank: own for rank in still if (own := self._needs_of(rank, states))}
        ended = set(range(len(pages))).difference(states.running)
        stuck = deadlocks.stuck_ranks(needs, ended)
        if not stuck:
            self._suspected_at = 0.0
            return self._prove_cycle(states, probe) if is_still else None
        if deadlocks.stuck_ranks(stuck, states.failed) and states.failed:
            in_new_group = (r for r, own in stuck.items() if own[0].call.name == NEW_GROUP)
            return Stranded([*stuck], [rank for rank in in_new_group if pages[rank].is_waiting])
        # Let the other ranks get there too, so that the report is whole and the same each time.
        self._suspected_at = self._suspected_at or time.monotonic()
        is_early = time.monotonic() < self._suspected_at + _LATECOMER_SECONDS
        if is_early and len(stuck) < len(states.running):
            return None
        return self._prove(stuck, ended, states, probe)

    def conclude(self, traffic: Mapping[int, Traffic | None]) -> Exception | None:
        """What is wrong with the work left when every rank has returned."""
        reported = {rank: each for rank, each in traffic.items() if each is not None}
        if len(reported) < len(self._pages):
            return None
        excused = {channel for each in reported.values() for channel in each.given_up}
        is_even = is_balanced(reported.values(), excused)
        if not (is_even or any(page.has_wildcard for page in self._pages)):
            needs = {rank: deadlocks.unanswered(self._pages, rank, excused) for rank in reported}
            return reports.left_unanswered(self._pages, {r: own for r, own in needs.items() if own})
        if forgotten := {rank: t.forgotten[0] for rank, t in reported.items() if t.forgotten}:
            return reports.never_awaited(forgotten)
        if excused:  # a call that timed out leaves those behind it unmatched
            return self._order.deadlock(self._allowed_hazards)
        return self._order.conclude(self._allowed_hazards)

    def judge_order(self) -> Exception | None:
        """Replay the calls of ranks that did not all return. Their logs outlive them."""
        if not self.is_on or len({page.epoch for page in self._pages}) > 1:
            return None
        if any(deadlocks.unanswered(self._pages, rank) for rank in range(len(self._pages))):
            return self._order.deadlock(self._allowed_hazards)
        return self._order.conclude(self._allowed_hazards)

    def _needs_of(self, rank: int, states: RankStates) -> list[Need]:
        pages = self._pages
        if rank in states.gathering:
            everyone = tuple(range(len(pages)))
            absent = frozenset(everyone).difference(states.gathering)
            return [Need(Call(deadlocks.GATHER, everyone, None), absent)]
        if entry := pages[rank].awaited():
            needs = [deadlocks.awaited(pages, rank, entry)]
        elif pages[rank].is_waiting:  # for a call that the ledger no longer has
            return []
        else:
            needs = []
        # It may be computing, or waiting inside C++ for any of these; the probe will tell. With a
        # future, the end of any of them may set off the call that the others wait for.
        if not needs or pages[rank].has_futures:
            needs += [n for n in deadlocks.unanswered(pages, rank) if n.call.name != NEW_GROUP]
        ends_by_itself = pages[rank].has_timed_wait or any(n.call.times_out for n in needs)
        if ends_by_itself and not any(n.is_hopeless(states.failed) for n in needs):
            return []
        if any(n.call.name == SEND and pages[r].has_wildcard for n in needs for r in n.absent):
            return []
        return needs

    def _prove(
        self, stuck: dict[int, list[Need]], ended: set[int], states: RankStates, probe: Probe
    ) -> Exception | None:
        if time.monotonic() < self._next_probe:
            return None
        pages = self._pages
        known = {r: own for r, own in stuck.items() if pages[r].is_waiting or r in states.gathering}
        # First without the ranks that only might be waiting, since one of those may be slow.
        for suspects in (deadlocks.stuck_ranks(known, ended), stuck):
            if suspects and probe(suspects, suspects.keys() - known.keys()):
                if all(
                    pages[rank].progress() == self._progress[rank] for rank in (*suspects, *ended)
                ):
                    advice = self._order.explain(suspects, self._allowed_hazards)
                    return reports.deadlock(pages, suspects, ended, advice)
                return None
        self._probe_pause = min(2 * self._probe_pause, _LONGEST_PROBE_PAUSE)
        self._next_probe = time.monotonic() + self._probe_pause
        return None

    def _prove_cycle(self, states: RankStates, probe: Probe) -> Exception | None:
        """Find ranks that have all made their calls, but have each queued one behind another.

        They really hang, so no hazard can allow it.
        """
        waits = [self._pages[rank].awaited() for rank in {*states.running} - {*states.gathering}]
        if states.failed or not waits or any(each is None or each.call.times_out for each in waits):
            return None
        return self._order.deadlock(()) if probe(states.running, states.running) else None

    def _verify(self, rank: int, told: CallTensors) -> None:
        sides = self._all_sides(rank, told)
        if sides and self.wrong_result is None and self._mismatch is None:
            from harness.collectives.in_driver import verification

            self.wrong_result = verification.check(sides, self._allowed_hazards)

    def _all_sides(self, rank: int, told: CallTensors) -> list[tuple[int, CallTensors]]:
        """Return each member's tensors, with its rank.

        It is empty until the last has been heard.
        """
        members = told.call.members(rank)
        if members == (rank, rank):  # a message to itself: the nth send goes to the nth recv
            unpaired = self._own_messages.setdefault(told.channel, [])
            if unpaired and unpaired[0].call.name != told.call.name:
                return [(rank, unpaired.pop(0)), (rank, told)]
            unpaired.append(told)
            return []
        place = told.channel, told.position
        self._tensors.setdefault(place, {})[rank] = told
        is_complete = self._tensors[place].keys() == set(members)
        return [*self._tensors.pop(place).items()] if is_complete else []


def is_balanced(traffic: Collection[Traffic], excused: Collection[int] = ()) -> bool:
    """Whether all members of every channel have made the same number of calls on it."""
    seen: dict[int, list[tuple[int, int]]] = {}
    for each in traffic:
        for channel, tally in each.tallies.items():
            if channel not in excused:
                seen.setdefault(channel, []).append(tally)
    return all(
        len(set(tallies)) == 1 and len(tallies) == tallies[0][1] for tallies in seen.values()
    )


def _changed_buffer(rank: int, call: Call) -> AssertionError:
    error = AssertionError(
        f"rank {rank} changed a buffer of {call.describe()} at {reports.where(call)} while the "
        "call was in flight. Leave its tensors alone until .wait() has returned."
    )
    return reports.at_first_line(error, {rank: call})
