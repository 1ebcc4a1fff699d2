"""What a process writes to its log. Times are ``now()``, which all processes of a machine share."""

import time
from typing import NamedTuple

Job = int | str
"""The ranks of one default group: a job's number under harness-sim, or any name for a crew."""
Line = tuple[str, int] | None


def now() -> int:
    """Return the time in microseconds."""
    return time.monotonic_ns() // 1000


class Seat(NamedTuple):
    """From now on the process is this rank."""

    job: Job
    rank: int


class Called(NamedTuple):
    """A collective, send or recv, before it is checked."""

    time: int
    thread: int
    name: str
    text: str
    nbytes: int
    line: Line
    track: str
    rank: int
    members: tuple[int, ...]  # who must all make it. Empty for a recv from any rank.
    channel: tuple[Job, int]
    position: int  # the members' calls at one position of a channel belong together


class Returned(NamedTuple):
    """The thread's latest call was launched, or else refused and so never made."""

    time: int
    thread: int
    was_refused: bool


class Stream(NamedTuple):
    """A stream. ``number`` tells it from others of its name."""

    number: int
    name: str
    is_collective: bool  # a group's own


class Launched(NamedTuple):
    """An op on a stream."""

    time: int
    thread: int
    name: str
    line: Line
    stream: Stream
    tick: int


class Computed(NamedTuple):
    """The CPU has finished an op."""

    time: int
    stream: int  # its number
    tick: int


class Waited(NamedTuple):
    """A stream, or else the host, waits for other streams' ops."""

    time: int
    thread: int
    line: Line
    stream: Stream | None
    ticks: dict[int, int]  # by the stream's number


class Allocated(NamedTuple):
    """The memory in use on one device has changed."""

    time: int
    device: str
    nbytes: int


class Fault(NamedTuple):
    """An error that was raised or reported."""

    time: int
    name: str
    text: str


Record = Seat | Called | Returned | Launched | Computed | Waited | Allocated | Fault
