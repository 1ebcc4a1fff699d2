"""What a process and the harness-sim process say to each other, beside the collective checks."""

import dataclasses
from typing import NamedTuple

from harness.collectives.ledger import Entry
from harness.collectives.messages import Disagreed, TimedOut, Traffic
from harness.wire.messages import Notice, Question


@dataclasses.dataclass(frozen=True)
class Hello(Notice):
    """A process's first message."""

    pid: int


@dataclasses.dataclass(frozen=True)
class Join(Question[int]):
    """The process is making a default group.

    The job's number, its ledger and a line for orders come back.
    """

    store: str  # the same for all who meet in one store
    rank: int
    size: int
    test: str | None


@dataclasses.dataclass(frozen=True)
class Leave(Question[None]):
    """The process has destroyed its default group, or is exiting."""

    has_failed: bool
    traffic: Traffic | None


@dataclasses.dataclass(frozen=True)
class LostPeer(Question[None]):
    """This call failed because a connection closed. If that is a deadlock, no answer comes."""

    entry: Entry


@dataclasses.dataclass(frozen=True)
class Mismatch(Question[None]):
    """A peer's call differs.

    This is a question, so that the rank stands still. Only a job of one gets an answer.
    """

    notice: Disagreed


@dataclasses.dataclass(frozen=True)
class Overdue(Question[bool]):
    """May the watchdog end this process? Not while a debugger holds a rank."""

    notice: TimedOut


class Fault(NamedTuple):
    text: str  # with the name of its class
    job: int | None
    rank: int | None
    test: str | None
    is_note: bool  # CUDA raises it too, so a program that catches it runs there as it does here


@dataclasses.dataclass(frozen=True)
class Faults(Notice):
    """The faults raised in this process that no test has said it expects. It replaces the last."""

    faults: tuple[Fault, ...]


@dataclasses.dataclass(frozen=True)
class Unchecked(Notice):
    """Something went unchecked."""

    text: str


@dataclasses.dataclass(frozen=True)
class ReadyToEnd(Notice):
    """The answer to ``PrepareToEnd``."""


# Orders, to a rank's own thread. If their line closes without ``Dismiss``, the rank exits.


class DumpStacks(NamedTuple):
    """Write the threads' stacks to the line, as faulthandler does."""


class PrepareToEnd(NamedTuple):
    """Flush, and say so. The job has a fault that it cannot go on from."""

    report: str
    shown_in: tuple[int, int] | None  # the device and inode of the file that already has the report


class Dismiss(NamedTuple):
    """The rank has left its job."""
