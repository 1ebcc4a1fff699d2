"""What a rank logs of its NCCL calls, so that their order can be replayed.

A *launch* is what NCCL runs as one kernel: a collective, one send or recv, or a whole batch. Each
joins a *queue*, which holds the rank's launches on one communicator.
"""

import enum
import marshal
import pickle
from typing import Any, NamedTuple

from harness.collectives.calls import Call

P2P_ORDER, GROUP_ORDER = "p2p-order", "group-order"  # for allow_hazards
# The largest send that has been seen to end in NCCL's buffers, before its recv had started.
BUFFERED_BYTES = 32 << 20

Communicator = tuple[int, ...]  # a hash of its group's name, then the two ranks if it is a pair's


class Kind(enum.IntEnum):
    """What a launch is. NCCL makes a lazy communicator in the first call that needs it."""

    SINGLE = 0
    BATCH = 1
    MAKE_GROUP = 2
    MAKE_PAIR = 3
    WITHDRAWAL = 4  # takes back the queue's latest launch, which the backend refused


MAKING = (Kind.MAKE_GROUP, Kind.MAKE_PAIR)


class Part(NamedTuple):
    """One call of a launch."""

    meeting: tuple[object, ...]  # equal for the ranks' sides of one call, and for no others
    size: int  # how many ranks have a side
    is_collective: bool
    pickled: bytes  # its Call, which is opened only for a report

    @property
    def call(self) -> Call:
        call: Call = pickle.loads(self.pickled)
        return call


class Launch(NamedTuple):
    kind: int
    thread: int  # each rank numbers its own threads and queues
    queue: int
    communicator: Communicator
    after: tuple[tuple[int, int], ...]  # other queues, and how many of their launches end first
    parts: tuple[Part, ...]
    is_simulated: bool


def encode(launch: Launch) -> bytes:
    plain: Any = (*launch[:-2], tuple(map(tuple, launch.parts)), launch.is_simulated)
    data = marshal.dumps(plain)  # several times as fast as pickling the named tuples
    return len(data).to_bytes(4, "big") + data


def decode(log: bytes) -> list[Launch]:
    """Decode a log's launches.

    A launch and its withdrawal cancel out, so that no peer's call can meet it in between.
    """
    decoded: list[Launch] = []
    end = 0
    while end < len(log):
        start = end + 4
        end = start + int.from_bytes(log[end:start], "big")
        *fields, parts, is_simulated = marshal.loads(log[start:end])
        launch = Launch._make((*fields, tuple(map(Part._make, parts)), is_simulated))
        if launch.kind == Kind.WITHDRAWAL and (at := _place_of(launch, decoded)) is not None:
            decoded[at] = decoded[at]._replace(parts=())  # others may count it in their ``after``
        else:
            decoded.append(launch)
    return decoded


def _place_of(withdrawal: Launch, decoded: list[Launch]) -> int | None:
    places = reversed(range(len(decoded)))
    return next((at for at in places if decoded[at].queue == withdrawal.queue), None)
