"""What the collective checks in a rank tell the driver, and ask of it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from harness._util.fault_plans import PlannedFault
from harness.collectives.calls import Call
from harness.wire.messages import Notice, Question
from harness.wire.parcels import Parcel

Result = TypeVar("Result")


class Traffic(NamedTuple):
    """A rank's collectives in this test or example."""

    tallies: dict[int, tuple[int, int]]  # by channel: its calls, and the channel's members
    forgotten: list[Call]  # started by the user's code, and never waited for
    given_up: tuple[int, ...] = ()  # channels on which a call timed out, so that nobody owes it one


@dataclasses.dataclass(frozen=True)
class Disagreed(Notice):
    """A peer's side of this call differs, so it was not launched."""

    channel: int
    position: int
    call: Call
    subject: str


@dataclasses.dataclass(frozen=True)
class CallTensors(Notice):
    """One call's inputs and outputs, for ``verify=True``."""

    channel: int
    position: int
    call: Call
    tensors: Parcel  # the inputs at the call, the outputs when done, and a PREMUL_SUM's factor


@dataclasses.dataclass(frozen=True)
class BufferChanged(Notice):
    """The program wrote to a buffer of this call while it was in flight."""

    call: Call


@dataclasses.dataclass(frozen=True)
class TimedOut(Notice):
    """The watchdog of simulated NCCL is due to end this rank."""

    words: str
    late: tuple[int, ...]  # the members that have not made the call, if that is known


@dataclasses.dataclass(frozen=True)
class Injecting(Question[bool]):
    """The rank has come to a fault that the user asked for. Is it to happen?"""

    fault: PlannedFault


@dataclasses.dataclass(frozen=True)
class LogSegment(Notice):
    """A part of the rank's log of NCCL launches, for which its page has no more room."""

    epoch: int
    number: int
    data: bytes


@dataclasses.dataclass(frozen=True)
class LedgerWrite(Notice):
    """On several machines: call this method of ``Page`` on the driver's copy of the rank's."""

    method: Callable[..., object]
    args: tuple[object, ...]


@dataclasses.dataclass(frozen=True)
class LedgerRead(Question[Result]):
    """On several machines: call this method of ``Peers`` on the driver's ledger."""

    method: Callable[..., Result]
    args: tuple[object, ...]
