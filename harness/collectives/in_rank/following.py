"""Telling the ledger and the driver what becomes of a simulated call after it has returned."""

from collections.abc import Callable

from harness._compat.autograd import is_unobserved
from harness._util import callers
from harness._util.text import name_ranks
from harness.collectives.in_rank.tracker import PostedCall, Tracker
from harness.collectives.in_rank.waits import Follower


class TrackedFollower(Follower):
    """It has no ``posted`` call if the checks are off."""

    def __init__(self, tracker: Tracker, posted: PostedCall | None = None) -> None:
        self._tracker, self._posted = tracker, posted

    def block(self, wait: Callable[[], object]) -> None:
        __tracebackhide__ = True
        if self._posted is None:
            wait()
        else:
            self._tracker.block_on(self._posted, wait)

    def failed(self, error: BaseException) -> None:
        """An error in the harness's own wait excuses no call, since the program never sees it."""
        self._tracker.note_error(error, None if is_unobserved() else self._posted)

    def lost_peer(self) -> None:
        if self._posted is not None:
            self._tracker.note_lost_peer(self._posted)

    def may_lose_peers(self) -> bool:
        return self._tracker.may_lose_peers

    def describe(self, name: str) -> tuple[str, str]:
        if (posted := self._posted) is None:
            return f"{name} on rank {self._tracker.rank}", ""
        call, late = posted.call, self._tracker.absent_from(posted)
        subject = (
            f"{call.describe()} on rank {self._tracker.rank}, at {callers.describe(call.line)},"
        )
        return subject, f" It waits for {name_ranks(late)}." if late else ""

    def timed_out(self, words: str) -> bool:
        late = () if self._posted is None else self._tracker.absent_from(self._posted)
        return self._tracker.report_timeout(words, late)
