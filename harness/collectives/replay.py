"""Running the ranks' launches as NCCL would, to find those that wait for each other.

A launch starts when the one before it in its queue has ended, and all those that it is ordered
after. It ends when every other side of each of its calls has started. A start or an end never
prevents another, so the outcome does not depend on the order in which the ranks' logs arrive.
"""

import collections
import graphlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from harness.collectives.calls import SEND, Call
from harness.collectives.launches import BUFFERED_BYTES, MAKING, Communicator, Kind, Launch, Part


class _Meeting:
    """The ranks' sides of one call."""

    __slots__ = ("is_met", "issued", "sides", "started")

    def __init__(self) -> None:
        self.sides: dict[int, Pending] = {}  # by rank, until it is met
        self.issued = self.started = 0
        self.is_met = False


class Pending:
    """A launch that has not ended."""

    __slots__ = ("has_started", "launch", "meetings", "queue", "unmet")

    def __init__(self, launch: Launch, queue: "_Queue") -> None:
        self.launch = launch
        self.queue = queue
        self.meetings: list[_Meeting] = []  # one for each part
        self.unmet = len(launch.parts)  # those from this index on are known to be met
        self.has_started = False

    def open_parts(self) -> Iterator[tuple[Part, _Meeting]]:
        pairs = zip(self.launch.parts, self.meetings, strict=True)
        return ((part, meeting) for part, meeting in pairs if not meeting.is_met)

    def members(self, call: Call) -> tuple[int, ...]:
        is_for_all = self.launch.kind == Kind.MAKE_GROUP
        return call.running(call.ranks) if is_for_all else call.members(self.queue.rank)


class _Queue:
    __slots__ = ("ended", "latest", "pending", "rank", "waiters")

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.pending: collections.deque[Pending] = collections.deque()
        self.latest: Pending | None = None
        self.ended = 0
        self.waiters: set[_Queue] = set()  # whose first launch is ordered after one of ours


class Wait(NamedTuple):
    """A launch that has started, and one of its calls whose other side on ``peer`` has not."""

    waiter: Pending
    call: Call
    peer: int
    other: Pending | None  # None if the peer has yet to issue it
    other_call: Call | None

    @property
    def rank(self) -> int:
        return self.waiter.queue.rank

    @property
    def is_certain(self) -> bool:
        """False if the call could end all the same, with its data left in NCCL's buffers."""
        call = self.call
        if self.waiter.launch.kind in MAKING or call.name == "barrier":
            return True
        if not call.nbytes or call.sent is not None:  # there may be nothing to exchange
            return False
        if call.nbytes > BUFFERED_BYTES:
            return True
        if call.root is None:
            return call.name != SEND
        receiver = self.rank if call.family in ("reduce", "gather") else self.peer
        return receiver == call.ranks[call.root]


class Replay:
    """Takes each rank's launches in their order, and keeps only those that have not ended."""

    def __init__(self) -> None:
        self.backlog = 0
        self._queues: dict[tuple[int, int], _Queue] = {}  # by rank and number
        self._meetings: dict[tuple[object, ...], _Meeting] = {}  # until all sides are issued

    def add(self, rank: int, launch: Launch) -> None:
        if (queue := self._queues.get((rank, launch.queue))) is None:
            queue = self._queues[rank, launch.queue] = _Queue(rank)
        if launch.kind == Kind.WITHDRAWAL:
            self._withdraw(queue)
            return
        queue.latest = pending = Pending(launch, queue)
        for part in launch.parts:
            meeting = self._meetings.pop(part.meeting, None) or _Meeting()
            meeting.issued += 1
            if meeting.issued < part.size:
                self._meetings[part.meeting] = meeting
            if not meeting.is_met:
                meeting.sides[rank] = pending
            pending.meetings.append(meeting)
        queue.pending.append(pending)
        self.backlog += 1
        if len(queue.pending) == 1:
            self._run(queue)

    def cycle(self, looks_ahead: bool = False) -> list[Wait]:
        """Waits that can never end, each for a call that the next one's launch holds back.

        If some cycle is certain, that is the one returned. ``looks_ahead`` counts calls that are
        yet to be issued, since they can only go behind those on their communicator.
        """
        queues, busy = self._busy_queues(), collections.defaultdict(list)
        for queue in queues if looks_ahead else ():
            busy[queue.rank, queue.pending[0].launch.communicator].append(queue)
        graph = {queue: [*self._blockers(queue, busy)] for queue in queues}
        certain = {
            queue: [(to, wait) for to, wait in edges if wait is None or wait.is_certain]
            for queue, edges in graph.items()
        }
        return _cycle_in(certain) or _cycle_in(graph)

    def let_through(self, cycle: list[Wait]) -> None:
        """Go on as if its launches had ended."""
        for wait in cycle:
            wait.waiter.unmet = 0
            self._run(wait.waiter.queue)

    def unanswered(self) -> list[Wait]:
        """The waits for a call that has not been issued."""
        heads = (queue.pending[0] for queue in self._busy_queues())
        return [wait for head in heads for wait in _waits_of(head) if wait.other is None]

    def _busy_queues(self) -> list[_Queue]:
        return [self._queues[key] for key in sorted(self._queues) if self._queues[key].pending]

    def _run(self, first: _Queue) -> None:
        """Start and end all that can, now that something has changed for ``first``."""
        changed = [first]
        while changed:
            queue = changed.pop()
            while queue.pending:
                head = queue.pending[0]
                if not head.has_started:
                    if head.launch.after and (earlier := next(self._ahead_of(head), None)):
                        earlier.waiters.add(queue)
                        break
                    _start(head, changed)
                while head.unmet and head.meetings[head.unmet - 1].is_met:
                    head.unmet -= 1
                if head.unmet:
                    break
                queue.pending.popleft()
                queue.ended += 1
                self.backlog -= 1
                changed += queue.waiters
                queue.waiters.clear()

    def _ahead_of(self, pending: Pending) -> Iterator[_Queue]:
        for number, count in pending.launch.after:
            if (queue := self._queues[pending.queue.rank, number]).ended < count:
                yield queue

    def _withdraw(self, queue: _Queue) -> None:
        """Take back the rank's latest launch.

        Its next call takes that one's place in its meetings.
        """
        pending = queue.latest
        assert pending is not None
        for part, meeting in zip(pending.launch.parts, pending.meetings, strict=True):
            meeting.sides.pop(queue.rank, None)
            meeting.issued -= 1
            meeting.started -= pending.has_started
            self._meetings[part.meeting] = meeting
        pending.launch = pending.launch._replace(parts=())
        pending.meetings, pending.unmet = [], 0
        self._run(queue)

    def _blockers(
        self, queue: _Queue, busy: dict[tuple[int, Communicator], list[_Queue]]
    ) -> Iterator[tuple[_Queue, Wait | None]]:
        """The queues that must move before this one can."""
        head = queue.pending[0]
        for earlier in self._ahead_of(head):
            yield earlier, None
        for wait in _waits_of(head):
            if wait.other is not None:
                yield wait.other.queue, wait
            elif head.launch.kind not in MAKING:
                for theirs in busy.get((wait.peer, head.launch.communicator), ()):
                    yield theirs, wait


def _start(pending: Pending, changed: list[_Queue]) -> None:
    pending.has_started = True
    for part, meeting in zip(pending.launch.parts, pending.meetings, strict=True):
        meeting.started += 1
        if meeting.started == part.size:
            meeting.is_met = True
            changed += [side.queue for side in meeting.sides.values()]
            meeting.sides.clear()


def _waits_of(pending: Pending) -> Iterator[Wait]:
    for part, meeting in pending.open_parts() if pending.has_started else ():
        call = part.call
        for peer in pending.members(call):
            if (other := meeting.sides.get(peer)) is None:
                yield Wait(pending, call, peer, None, None)
            elif not other.has_started:
                theirs = other.launch.parts[other.meetings.index(meeting)]
                yield Wait(pending, call, peer, other, theirs.call)


def _cycle_in(graph: dict[_Queue, list[tuple[_Queue, Wait | None]]]) -> list[Wait]:
    try:
        graphlib.TopologicalSorter({q: [to for to, _ in own] for q, own in graph.items()}).prepare()
    except graphlib.CycleError as error:
        queues = error.args[1][::-1]  # each is now followed by one that it waits for
        steps = itertools.pairwise(queues)
        found = (next(wait for to, wait in graph[one] if to is two) for one, two in steps)
        waits = [wait for wait in found if wait is not None]
        first = min(range(len(waits)), key=lambda index: waits[index].rank)
        return waits[first:] + waits[:first]
    return []
