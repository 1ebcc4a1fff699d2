"""What the harness itself raises. An exception from the user's code keeps its own type."""

import enum
import pickle


class HarnessError(Exception):
    """Base of the errors that the harness itself raises."""


class RankCrash(HarnessError):
    """A rank's process died or exited before its work was done."""


class RankTimeout(HarnessError):
    """At least one rank was still running when the timeout ran out."""


class CollectiveMismatch(HarnessError):
    """The members of a group disagree about a collective."""


class CollectiveHazard(HarnessError):
    """A call that would corrupt data on gloo or fail on NCCL."""


class StreamRace(HarnessError):
    """A GPU could run two accesses to the same memory in either order, and one is a write."""


class HarnessWarning(UserWarning):
    """Base of the harness's warnings. Each says that a verdict may be wrong, and how to fix that.

    ``-W error::harness.HarnessWarning`` makes them failures.
    """


class CollectiveWarning(HarnessWarning):
    """A collective works here, or its error was dropped, but it is likely a mistake."""


class ToleranceWarning(HarnessWarning):
    """A comparison's tolerance is as large as its values, so that an error in them would pass."""


class Deadlock(HarnessError):
    """Ranks wait for something that can never happen."""


class DrawMismatch(HarnessError):
    """The ranks of one Hypothesis example made different ``data.draw`` calls."""


class DeviceUnavailable(HarnessError):
    """This machine has too few devices of the kind that was asked for."""


class NodeLost(HarnessError):
    """One of the machines of a run has gone, or stopped answering."""


class PicklingError(HarnessError, pickle.PicklingError):
    """A value cannot travel between the driver and the ranks."""


class TrainingMismatch(AssertionError):
    """Sharded training left the course of one process. The attributes say where it first did."""

    step: int
    """The training step, from 1. It is 0 for the state before training."""
    phase: str
    """``output``, ``loss``, ``gradient``, ``parameter``, ``buffer``, ``optimizer state`` or
    ``hyperparameter``."""
    name: str
    """The tensor's name in the unsharded model."""
    module: str | None = None
    """Where the output or the loss differs, the first module whose output does, if any."""


class PeerLeft(BaseException):
    """Unwinds a rank whose peers have stopped. It is an effect, never reported as the cause."""


class Interrupted(RankCrash):
    """A rank was interrupted before its work was done, as the driver does to stop it."""


class Severity(enum.IntEnum):
    """How much an exception that ended a rank's work weighs. The heaviest is reported."""

    EARLY_EXIT = 0  # no failure, such as a skip
    EXPECTED = 1  # a failure of the one kind that an xfail allows
    FAILURE = 2


def add_note(error: BaseException, note: str) -> None:
    """``BaseException.add_note``, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
