"""One job: its ledger, its members, and the verdict on its collectives."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Collection
from typing import cast

from harness.cli.in_command import output, stuck
from harness.cli.in_command.clients import Client, Member
from harness.cli.messages import Dismiss, Join, Leave, PrepareToEnd
from harness.cli.settings import Settings
from harness.collectives import deadlocks, ledger
from harness.collectives.calls import NEW_GROUP
from harness.collectives.in_driver import reports
from harness.collectives.in_driver.monitor import Monitor, RankStates
from harness.collectives.messages import Disagreed, TimedOut, Traffic
from harness.driver import lateness, probes
from harness.driver.process import RankProcess

_FLUSH_SECONDS = 5.0  # for a rank to get ready for its end. Then it is killed.


class Job:
    """The ranks of one default group, watched by the same monitor and probes as the marker's."""

    def __init__(
        self,
        number: int,
        first: Join,
        settings: Settings,
        report: Callable[["Job", Exception], str],
        has_unread_messages: Callable[[Collection[Client]], bool],
    ) -> None:
        """Make the job's ledger.

        ``report`` shows a fault to the user, and returns what it has shown.
        """
        self.number = number
        self.size = first.size
        is_sampled = self.size == settings.world_size
        self.expected = len(settings.ranks) if is_sampled else self.size  # processes
        self.test = first.test
        self.members: dict[int, Member] = {}
        self.fault: Exception | None = None
        self._store = first.store
        self._report = report
        self._has_unread_messages = has_unread_messages
        self._descriptor = ledger.create(self.size)
        self._ledger = ledger.Ledger(self._descriptor)
        self._monitor = Monitor(self._ledger.pages, settings.allow_hazards)
        self._handlers = self._monitor.handlers()
        self._returned: dict[int, Traffic | None] = {}
        self._end_by: float | None = None
        # To the monitor, a rank that is never started has returned without a call.
        for rank in set(range(self.size)).difference(settings.ranks) if is_sampled else ():
            self._ledger.pages[rank].begin_epoch(is_on=True)
            self._returned[rank] = Traffic({}, [])

    @property
    def running(self) -> list[int]:
        return [rank for rank, member in self.members.items() if member.is_running]

    @property
    def has_made_calls(self) -> bool:
        return any(page.counts() for page in self._ledger.pages if page.epoch)

    @property
    def progress(self) -> object:
        """It changes with each call, and each rank that comes or goes."""
        return self.running, [page.progress() for page in self._ledger.pages]

    def has_seat_for(self, join: Join) -> bool:
        """Whether the joining rank belongs to this job.

        A store may serve one job after another, also after one that never got all its ranks.
        """
        is_alike = (join.store, join.size) == (self._store, self.size)
        return is_alike and join.rank not in self.members and len(self.running) == len(self.members)

    def admit(self, client: Client, rank: int) -> None:
        ours, theirs = socket.socketpair()
        self.members[rank] = Member(client, rank, ours)
        client.rank = rank
        with theirs:
            client.answer(None, self._descriptor, theirs.fileno(), value=self.number)

    def close(self) -> None:
        is_whole = len(self.members) == self.expected
        if self.fault is None and is_whole and len(self._returned) < self.size:
            self._note(self._monitor.judge_order())
        for member in self.members.values():
            member.close()
        self._ledger.close()
        os.close(self._descriptor)

    # A member's messages

    def hear(self, rank: int, notice: object) -> None:
        """Handle a notice of the collective checks."""
        self._handlers[type(notice)](rank, notice)

    def note_mismatch(self, rank: int, notice: Disagreed) -> None:
        self.hear(rank, notice)
        if self.size == 1:  # it may be pytest's own process, and no peer is left waiting
            self._note(mismatch := self._monitor.mismatch(()))
            self.members[rank].client.answer(error=mismatch)

    def note_lost_peer(self, rank: int, entry: ledger.Entry) -> None:
        self._end_if_abandoned(rank, [deadlocks.awaited(self._ledger.pages, rank, entry)])
        if self._end_by is None:
            self.members[rank].client.answer()

    def judge_overdue(self, rank: int, notice: TimedOut, *, is_fault: bool) -> None:
        """Answer a watchdog that is due to end its process, after a look at the late ranks."""
        threads = self.find_threads()
        if may_end := not stuck.is_being_debugged(threads):
            error = lateness.watchdog_error(rank, notice, threads)
            if notice.late and not set(notice.late) & threads.keys():
                pass  # they have failed, which is the cause, and this rank says the rest itself
            elif is_fault:
                self._note(error)
            else:
                output.say(output.job_fault(self.number, self.test, error))
        self.members[rank].client.answer(value=may_end)

    def note_leave(self, rank: int, leave: Leave) -> None:
        if leave.has_failed and leave.traffic is not None:  # perhaps for a wait inside C++
            needs = deadlocks.unanswered(self._ledger.pages, rank, leave.traffic.given_up)
            self._end_if_abandoned(rank, [each for each in needs if each.call.name != NEW_GROUP])
        if self._end_by is None:
            if not leave.has_failed:
                self._returned[rank] = leave.traffic
            member = self.members[rank]
            member.order(Dismiss())
            member.close()
            member.client.answer()

    # Verdicts

    def check(self) -> None:
        """Look for a fault in the job. Call it every few hundredths of a second."""
        if self._end_by is not None:
            self._end_when_ready(self._end_by)
            return
        self._note(self._monitor.wrong_result)
        if not (running := self.running):
            self._note(self._monitor.mismatch(()) or self._monitor.conclude(self._returned))
        elif len(self.members) == self.expected and self.size > 1:
            failed = self.members.keys() - running - self._returned.keys()
            finding = self._monitor.check(RankStates(running, (), failed), self._probe)
            if isinstance(finding, Exception):  # ranks that a failure strands are the launcher's
                self._end(finding)

    def find_threads(self) -> stuck.Threads:
        running = [self.members[rank] for rank in sorted(self.running)]
        return probes.dump_stacks(cast(list[RankProcess], running))

    def describe_places(self, threads: stuck.Threads, seconds: float, timeout: float) -> str:
        return stuck.places(threads, self._ledger.pages, seconds, timeout)

    def time_out(self, threads: stuck.Threads, timeout: float) -> None:
        if self._end_by is None:
            self._end(stuck.timed_out(threads, self._ledger.pages, timeout))

    def _probe(self, ranks: Collection[int], unconfirmed: Collection[int]) -> bool:
        members = [self.members[rank] for rank in sorted(self.members)]
        is_blocked = probes.are_blocked(cast(list[RankProcess], members), ranks, unconfirmed)
        return is_blocked and not self._has_unread_messages([each.client for each in members])

    def _end_if_abandoned(self, rank: int, needs: list[deadlocks.Need]) -> None:
        """End the job as deadlocked if ``rank`` waits for a peer that has returned.

        The rank has an error only because that peer closed its connections.
        """
        hopeless = [n for n in needs if n.is_hopeless(self._returned) and not n.call.times_out]
        if not hopeless or not self._monitor.is_on or self._end_by is not None:
            return
        pages = self._ledger.pages
        waits = {other: pages[other].awaited() for other in self.running}
        needs_of = {r: [deadlocks.awaited(pages, r, entry)] for r, entry in waits.items() if entry}
        waiting = deadlocks.stuck_ranks(needs_of | {rank: hopeless}, self._returned)
        self._end(self._monitor.mismatch(()) or reports.deadlock(pages, waiting, self._returned))

    def _note(self, fault: Exception | None) -> None:
        """Report a fault that leaves nobody waiting, so the job may go on."""
        if fault is not None and self.fault is None:
            self.fault = fault
            self._report(self, fault)

    def _end(self, fault: Exception) -> None:
        self.fault, self._end_by = fault, time.monotonic() + _FLUSH_SECONDS
        order = PrepareToEnd(self._report(self, fault), _identify_stderr())
        for rank in self.running:
            self.members[rank].order(order)

    def _end_when_ready(self, deadline: float) -> None:
        """End all ranks at once, so that none has the time to take a peer's exit for the cause."""
        running = [self.members[rank] for rank in self.running]
        if all(member.is_ready_to_end for member in running) or time.monotonic() > deadline:
            for member in running:
                if not member.is_ready_to_end:
                    member.kill()
                member.close()


def _identify_stderr() -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        stderr = os.fstat(2)
        return stderr.st_dev, stderr.st_ino
    return None
