"""The tracker of a process that may be a rank of one job after another."""

import re
import threading
from collections.abc import Callable, Sequence

from harness.cli.messages import LostPeer, Overdue
from harness.collectives import ledger
from harness.collectives.calls import Call
from harness.collectives.in_rank.tracker import PostedCall, PreparedCall, Result, Tracker
from harness.collectives.messages import TimedOut
from harness.sim.nccl import absent
from harness.wire.link import Link

_CLOSED = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Socket (unexpectedly )?closed")


class JobTracker(Tracker):
    """A tracker that is off between jobs."""

    def __init__(self, link: Link) -> None:
        super().__init__(link, 0, 1, ledger.private_page(), ledger.Peers(()))

    def take_seat(self, rank: int, pages: Sequence[ledger.Page]) -> None:
        self.rank, self.size = rank, len(pages)
        self._page, self._peers = pages[rank], ledger.Peers(pages)
        self._main_thread = threading.get_ident()

    def leave_seat(self) -> None:
        """Leave the job. Its page stays as it is, for the ranks that are still there."""
        self.is_on = False
        self.take_seat(0, [ledger.private_page()])
        self.unwaited.clear()

    def prepare(self, call: Call, group_name: str) -> PreparedCall:
        if absent.world.started and self.size > 1:
            call = call._replace(started=tuple(sorted(absent.world.started)))
        return super().prepare(call, group_name)

    def wait_timed(self, wait: Callable[[], Result]) -> Result:
        __tracebackhide__ = True
        try:
            return super().wait_timed(wait)
        except RuntimeError as error:
            vars(error)["was_timed"] = True  # so the program is ready for its peer not to come
            raise

    def note_error(self, error: BaseException, posted: PostedCall | None = None) -> None:
        if _CLOSED.search(str(error)) and not hasattr(error, "was_timed") and posted is not None:
            self.note_lost_peer(posted)
        super().note_error(error, posted)

    def note_lost_peer(self, posted: PostedCall) -> None:
        """Ask harness-sim whether a closed connection means a deadlock.

        Under the marker a rank that has returned keeps its connections. Here it may exit.
        """
        if self.is_on:
            self.link.ask(LostPeer(ledger.Entry(posted.channel, posted.position, posted.call)))

    @property
    def may_lose_peers(self) -> bool:
        return True

    def report_timeout(self, words: str, late: tuple[int, ...]) -> bool:
        try:
            return self.link.ask(Overdue(TimedOut(words, late)))
        except (OSError, EOFError):  # the command has ended
            return True
