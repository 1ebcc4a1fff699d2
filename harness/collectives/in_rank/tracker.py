"""A rank's bookkeeping of its calls: post each one, compare it with its peers', note the waits."""

import contextlib
import dataclasses
import math
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from harness._util.fault_plans import PlannedFault
from harness.collectives import ledger
from harness.collectives.calls import RECV, SEND, SHAPE_ONLY, Call, disagreement, stable_hash
from harness.collectives.in_rank import timeouts
from harness.collectives.in_rank.deferred_warnings import DeferredWarnings, Line
from harness.collectives.in_rank.tensor_copies import TensorCopies
from harness.collectives.messages import Disagreed, Injecting, LogSegment, TimedOut, Traffic
from harness.errors import CollectiveWarning, PeerLeft
from harness.options import Options
from harness.wire.link import Link

if TYPE_CHECKING:
    from harness.collectives.in_rank.order import IssuedLaunch, Route

Result = TypeVar("Result")

_PEER_SECONDS = 2.0
_NO_ROOM = (
    "the collective checks were off for the rest of this test, because the ledger had no room for "
    f"this call. It holds {ledger.MOST_CHANNELS:,} groups and pairs of ranks with a tag, and calls "
    "of some thousand tensors. Reuse tags, or split the call."
)
_FORGOTTEN = (
    "this call was not compared with another rank's, which had made its own over "
    f"{ledger.KEPT_RECORDS:,} calls earlier. Let the ranks meet more often, as at a barrier."
)


class PreparedCall:
    """A call with all that is needed to post it, cached because a loop repeats its calls."""

    __slots__ = (
        "call",
        "compared",
        "digest",
        "group_name",
        "is_accepted",
        "is_wildcard",
        "name_hash",
        "peers",
        "pickled",
    )

    def __init__(self, call: Call, group_name: str, rank: int, same_line: bool) -> None:
        # With the ranks, since torch reuses names after a destroy.
        name: tuple[object, ...] = (group_name, call.ranks, call.backend)
        if call.is_point_to_point:
            ends = (rank, None if call.peer is None else call.ranks[call.peer])
            name += (*(ends if call.name == SEND else ends[::-1]), call.tag)
        self.call = call
        self.group_name = group_name
        self.is_accepted = False  # whether the device is known to take its arguments
        self.is_wildcard = call.is_wildcard
        self.peers = () if call.is_wildcard else tuple(set(call.members(rank)) - {rank})
        self.compared = self.peers
        if call.sent is not None:  # what a rank sends to itself must add up too
            self.compared = (*self.peers, rank)
        self.name_hash = stable_hash(name)
        self.pickled = pickle.dumps(call)
        self.digest = call.digest(same_line)


@dataclasses.dataclass(slots=True)
class PostedCall:
    """One call that this rank has posted to the ledger, until its wait. The tracker owns it."""

    prepared: PreparedCall
    channel: int
    position: int
    number: int  # of its record in the ledger
    is_direct: bool = False  # the user's own code holds its Work, and must wait for it
    is_async: bool = True
    is_stream_ordered: bool = False
    deadline: float = math.inf  # from before its launch, so that it cannot time out sooner
    copies: TensorCopies | None = None
    future: Any = None  # completes once the outputs are copied
    batched: "Sequence[PostedCall]" = ()  # other calls that have no work but this one's
    route: "Route | None" = None  # if NCCL runs it
    issued: "IssuedLaunch | None" = None

    @property
    def call(self) -> Call:
        return self.prepared.call

    def all_copies(self) -> list[TensorCopies]:
        return [each.copies for each in (self, *self.batched) if each.copies is not None]


class Tracker:
    """Lives in a rank, and is the one writer of that rank's page of the ledger."""

    def __init__(
        self, link: Link, rank: int, size: int, page: ledger.Page, peers: ledger.Peers
    ) -> None:
        self.link = link
        self.rank = rank
        self.size = size
        self.options: Options | None = None
        self.is_on = False
        self.unwaited: dict[Any, PostedCall] = {}  # by Work
        self.deferred_warnings = DeferredWarnings()
        self.has_skipped_checks = False  # in this epoch
        self._page = page
        self._peers = peers
        self._tallies: dict[int, tuple[int, int]] = {}
        self._forgotten: list[Call] = []
        self._deadlines: dict[int, float] = {}  # by channel: when a call on it has timed out
        self._last_unseen: int | None = None  # the channel of the latest call whose work is unknown
        self._has_broken_group = False
        self._last_recv = 0  # its record's number
        self._lock = threading.Lock()
        self._main_thread = threading.get_ident()

    def begin_epoch(self, options: Options | None = None) -> None:
        self.options = options or self.options
        self.is_on = self.options is not None and self.options.verify is not False
        self._page.begin_epoch(self.is_on)
        self._tallies = {}
        self._forgotten = []
        self._deadlines, self._last_unseen = {}, None
        self.has_skipped_checks = False
        self.unwaited.clear()

    def skip_checks(self, why: str, line: Line) -> None:
        """Warn that a call went unchecked.

        Whatever does so with the checks on must come through here.
        """
        if self.is_on:
            self.has_skipped_checks = True
            self.deferred_warnings.add(
                f"{why} verify=False turns off the checks and this warning.", line
            )

    def turn_off(self, why: str, line: Line) -> None:
        """Turn the checks off for the rest of the epoch. The driver then trusts no rank's page."""
        self.skip_checks(why, line)
        self.is_on = False
        self._page.turn_off()

    def traffic(self) -> Traffic | None:
        if not self.is_on:
            return None
        return Traffic(self._tallies, self._forgotten + self._owed_waits(), self._given_up())

    def drop_works(self) -> None:
        """Drop the unwaited works at a test's end.

        They hold tensors, and only their calls matter now.
        """
        self._forgotten += self._owed_waits()
        self.unwaited.clear()

    @property
    def may_have_broken_group(self) -> bool:
        return self._has_broken_group or bool(self._given_up())

    def note_broken_group(self) -> None:
        self._has_broken_group = True

    def note_error(self, error: BaseException, posted: PostedCall | None = None) -> None:
        """Record that a launch or a wait has failed. The program may expect that, and go on."""
        if not timeouts.may_have_broken_the_group(error):
            return
        self._has_broken_group = True
        if posted is None:
            return
        ended = [posted]
        if posted.call.is_point_to_point or posted.call.times_out:  # gloo closed the connections
            group = posted.prepared.group_name
            ended += (p for p in list(self.unwaited.values()) if p.prepared.group_name == group)
        for each in ended:
            each.is_direct = False
            self._deadlines[each.channel] = -math.inf

    def note_lost_peer(self, posted: PostedCall) -> None:
        """Record that a call has failed because a member closed its connection."""

    @property
    def may_lose_peers(self) -> bool:
        """Whether a closed connection can be anything but the driver's way to free this rank."""
        return self.options is not None and bool(self.options.faults)

    def claim(self, fault: PlannedFault) -> bool:
        return self.link.ask(Injecting(fault))

    def absent_from(self, posted: PostedCall) -> tuple[int, ...]:
        """Find the members that have yet to make the call."""
        place = posted.channel, posted.position
        return tuple(r for r in posted.prepared.peers if not self._peers.has_made(r, *place))

    def report_timeout(self, words: str, late: tuple[int, ...]) -> bool:
        """Return whether the process must end itself. Here the driver stops it."""
        self._has_broken_group = True
        self.link.tell(TimedOut(words, late))
        return False

    def note_unseen_wait(self, posted: PostedCall) -> None:
        """Record a call that C++ waits for. Only the clock can tell that it may have timed out."""
        self._last_unseen = posted.channel
        if posted.call.times_out:
            self._deadlines.setdefault(posted.channel, posted.deadline)

    def note_unknown_timeout(self) -> None:
        """Record a failed timed wait for a work that we never saw, as from ``group.allreduce``."""
        if self._last_unseen is not None:
            self._deadlines[self._last_unseen] = -math.inf

    def note_future(self) -> None:
        if not self._page.has_futures:
            self._page.note_future()

    def prepare(self, call: Call, group_name: str) -> PreparedCall:
        assert self.options is not None
        return PreparedCall(call, group_name, self.rank, self.options.same_line)

    def post(self, prepared: PreparedCall) -> PostedCall:
        """Publish a call, and stop this rank if a peer has published a different one.

        Each rank writes before it reads, so of two that disagree, at least one sees it and does not
        reach the backend. That is why the backend never meets a mismatch.
        """
        page = self._page
        if prepared.call.name == RECV and page.has_wildcard:
            prepared = self.prepare(prepared.call._replace(unchecked=True), prepared.group_name)
        channel = page.channel(prepared.name_hash)
        with self._lock:  # leaving it is also the memory barrier between the write and the reads
            number, position = page.append(channel, prepared.pickled, prepared.digest)
            if not number:
                self.turn_off(_NO_ROOM, prepared.call.line)
            elif prepared.is_wildcard:
                page.add_wildcards(1)
            else:
                self._tallies[channel] = position + 1, len(prepared.peers) + 1
        posted = PostedCall(prepared, channel, position, number)
        if prepared.call.name == RECV:
            self._last_recv = 0 if prepared.call.unchecked else number
        if number:
            for rank in self._peers.may_disagree(
                prepared.compared, channel, position, prepared.digest
            ):
                self._compare(posted, rank)
        return posted

    def retract(self, posted: PostedCall) -> None:
        if not posted.number:
            return
        with self._lock:
            self._page.retract(posted.channel, posted.number)
            if posted.prepared.is_wildcard:
                self._page.add_wildcards(-1)
            elif posted.position:
                self._tallies[posted.channel] = posted.position, self._tallies[posted.channel][1]
            else:
                del self._tallies[posted.channel]

    def log(self, record: bytes) -> None:
        """Add to the log of launches. One thread at a time may call it."""
        if full := self._page.log(record):
            self.link.tell(LogSegment(self._page.epoch, *full))

    def await_comparison(self, posted: PostedCall) -> None:
        """Give the peers a moment to post their side of a call that will not be launched."""
        give_up = time.monotonic() + _PEER_SECONDS
        for rank in posted.prepared.peers:
            place = rank, posted.channel, posted.position
            while self._peers.call_at(*place) is None and time.monotonic() < give_up:
                time.sleep(0.002)
            self._compare(posted, rank)

    def resolve_wildcard(self, posted: PostedCall, source: int) -> PostedCall:
        """Post a finished recv from any source again, as one from ``source``."""
        with self._lock:
            self._page.add_wildcards(-1)
        # Among several receives, which message went to which is the backend's secret.
        resolved = posted.call._replace(peer=source, unchecked=posted.number != self._last_recv)
        return self.post(self.prepare(resolved, posted.prepared.group_name))

    def block_on(self, posted: PostedCall, wait: Callable[..., Result], *args: Any) -> Result:
        if threading.get_ident() != self._main_thread:
            return wait(*args)
        self._page.set_waiting(posted.number)
        try:
            return wait(*args)
        finally:
            self._page.set_waiting(0)

    @contextlib.contextmanager
    def waiting_for(self, goal: int) -> Iterator[None]:
        """Record for reports that the block's waits follow from the program's wait for ``goal``."""
        if is_main := threading.get_ident() == self._main_thread:
            self._page.set_goal(goal)
        try:
            yield
        finally:
            if is_main:
                self._page.set_goal(0)

    def wait_timed(self, wait: Callable[[], Result]) -> Result:
        """Run a wait that ends by itself, and so is never a part of a deadlock."""
        __tracebackhide__ = True
        with self._lock:
            self._page.add_timed_waits(1)
        try:
            return wait()
        finally:
            with self._lock:
                self._page.add_timed_waits(-1)

    def _owed_waits(self) -> list[Call]:
        return [each.call for each in list(self.unwaited.values()) if each.is_direct]

    def _given_up(self) -> tuple[int, ...]:
        if not self._deadlines:
            return ()
        now = time.monotonic()
        return tuple(channel for channel, end in list(self._deadlines.items()) if end <= now)

    def _compare(self, posted: PostedCall, rank: int) -> None:
        assert self.options is not None
        place = rank, posted.channel, posted.position
        ours, theirs = posted.call, self._peers.call_at(*place)
        if theirs is None and not ours.unchecked and self._peers.has_forgotten(*place):
            self.skip_checks(_FORGOTTEN, ours.line)
        subject = theirs and disagreement(ours, self.rank, theirs, rank, self.options.same_line)
        if theirs and subject == SHAPE_ONLY:
            try:
                _warn_of_shapes(*((ours, theirs) if self.rank < rank else (theirs, ours)))
            except Warning:  # the filters made it an error
                self.retract(posted)
                raise
        elif subject:
            self.link.tell(Disagreed(posted.channel, posted.position, ours, subject))
            raise PeerLeft


def _warn_of_shapes(first: Call, second: Call) -> None:
    filename, line = first.line or ("<unknown>", 0)
    warnings.warn_explicit(
        f"ranks gave {first.name} tensors of different shapes with the same number of elements: "
        f"{' and '.join(sorted((first.payload(), second.payload())))}. They are matched in memory "
        "order. If that is intended, flatten them first.",
        CollectiveWarning,
        filename,
        line,
    )
