"""What the driver and a rank say to each other. docs/architecture.md follows one test through it.

The driver sends a ``RunTask``, and the rank ends it with ``Done``. In between, the rank may send
notices and questions. The collective checks and the pytest plugin add kinds of their own.
"""

import dataclasses
import signal
from typing import ClassVar, NamedTuple

from harness.collectives.messages import Traffic
from harness.devices import Seat
from harness.options import Options, WorldSpec
from harness.wire.failures import Failure
from harness.wire.messages import Notice, Question
from harness.wire.mirror import Changes, ProcessState
from harness.wire.parcels import Parcel

# Makes a rank write its stacks. Real-time signals are the ones that users' code leaves alone.
STACK_SIGNAL = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
# Makes a rank hang up while its main thread is blocked.
HANG_UP_SIGNAL = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else signal.SIGURG


class Task:
    """Work for every rank. The rank's code for each kind is registered with ``performer``."""

    begins_test: ClassVar[bool] = False  # so the rank first catches up with the driver
    may_leave_work: ClassVar[bool] = False  # collectives that a later task of the test finishes
    may_fail: ClassVar[bool] = False  # without leaving the ranks unfit for another test


@dataclasses.dataclass(frozen=True)
class Start(Task):
    """A rank's first task: set its device up, and join the default group."""

    seat: Seat
    spec: WorldSpec
    variables: dict[str, str]  # which the driver's environment never replaces
    defaults: dict[str, str]  # which apply only where the rank has no value
    surroundings: ProcessState
    inherited: dict[str, str] | None  # on another machine: the driver's variables that stay there
    preload: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class CallFunction(Task):
    """Call a function, for ``harness.run``."""

    begins_test = True
    seed: int
    options: Options
    function: Parcel
    arguments: Parcel


class CheckDevice(Task):
    """Check the device after a failure.

    It raises, or hangs, if that or a communicator cannot go on.
    """

    may_leave_work = True


@dataclasses.dataclass(frozen=True)
class PostMortem(Task):
    """That rank opens pdb on the failure of the task before. Its result says if it had one."""

    may_leave_work = True
    rank: int


class Update(NamedTuple):
    """What changed in the driver since a rank last heard."""

    options: Options
    changes: Changes
    filters: list[Parcel] | None
    initializer: Task | None  # a front end's, once for each rank and again when it changes


class RunTask(NamedTuple):
    """A task on its way to a rank."""

    task: Task
    update: Update | None = None
    show_locals: bool = False
    keeps_error: bool = False  # for a post-mortem


class HangUp:
    """To an idle rank: close the backend's connections, which frees the peers that wait."""


@dataclasses.dataclass(frozen=True)
class Warned(Notice):
    """A warning that has passed the rank's filters."""

    text: str
    category: Parcel
    filename: str
    line: int


@dataclasses.dataclass(frozen=True)
class Gather(Question[list[Parcel]]):
    """``world.gather``. It is answered once all ranks have asked."""

    value: Parcel
    wants_all: bool


@dataclasses.dataclass(frozen=True)
class Prompt(Question[str]):
    """The debugger has printed this, and wants a line."""

    text: str


@dataclasses.dataclass(frozen=True)
class Failing(Notice):
    """A failure, sent ahead of Done: showing a frame's variables can hang or crash the rank."""

    failure: Failure


class Health(NamedTuple):
    """A rank's side of the question whether its crew can serve another test."""

    reusable: bool
    counters: dict[str, int]  # ranks that report the same name must report the same number
    traffic: Traffic | None  # None with the collective checks off


@dataclasses.dataclass(frozen=True)
class Done(Notice):
    result: object
    failure: Failure | None
    health: Health
