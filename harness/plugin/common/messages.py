"""What the plugin's code in a rank tells the pytest process, and asks of it."""

import dataclasses
from pathlib import Path

from harness.errors import Severity
from harness.plugin.common.plans import Delivery, Proxied
from harness.wire.failures import Failure
from harness.wire.messages import Notice, Question
from harness.wire.parcels import Parcel


@dataclasses.dataclass(frozen=True)
class UseObject(Question[Parcel | Proxied | None]):
    """Read an attribute of a proxied object, or call it. None answers that it is a method."""

    number: int
    name: str
    arguments: Parcel | None = None


@dataclasses.dataclass(frozen=True)
class AddFinalizer(Question[int]):
    """The rank has a finalizer for that proxied object.

    The answer is the key of its ``TearDown``.
    """

    number: int


@dataclasses.dataclass(frozen=True)
class GetFixture(Question[Delivery]):
    name: str


@dataclasses.dataclass(frozen=True)
class RewriteAsserts(Question[Parcel]):
    path: Path


@dataclasses.dataclass(frozen=True)
class IsExpectedFailure(Question[Severity]):
    """Whether the test's xfail expects this failure."""

    failure: Failure


@dataclasses.dataclass(frozen=True)
class Draw(Question[Parcel | None]):
    """``data.draw``. None answers that the example is over."""

    description: str
    arguments: Parcel


@dataclasses.dataclass(frozen=True)
class Note(Notice):
    """Hypothesis's ``note``."""

    text: str


@dataclasses.dataclass(frozen=True)
class Logged(Notice):
    line: str


@dataclasses.dataclass(frozen=True)
class SnapshotSeen(Notice):
    filename: str
    line: int
    actual: str
    is_new: bool


@dataclasses.dataclass(frozen=True)
class Covered(Notice):
    """The lines, or the arcs, that have run in each file."""

    measured: dict[str, list[object]]


@dataclasses.dataclass(frozen=True)
class CopiesChanged(Notice):
    keys: list[int]
