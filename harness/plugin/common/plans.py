"""What the plugin tells a rank about a session, a test and an example."""

import dataclasses
from typing import Any, NamedTuple, NoReturn

from harness.errors import PicklingError
from harness.options import Options
from harness.protocol import Task
from harness.wire.parcels import Parcel

STATE_MACHINE_REFUSAL = (
    "Hypothesis state machines cannot run on ranks, because each rank would choose its own steps. "
    "Use @given with st.data(), and draw the next step in a loop."
)


@dataclasses.dataclass(frozen=True)
class JoinSession(Task):
    """Before a rank's first test: import, assert and log as the pytest process does."""

    config: int  # its number among the driver's objects
    root: str
    import_mode: str
    namespace_packages: bool
    rewrite: tuple[str, ...] | None  # modules whose asserts are rewritten, unless --assert=plain
    log_level: int | None
    log_format: str
    coverage: Parcel | None  # its configuration, if the driver measures it


class Built(NamedTuple):
    """An argument that is the value of a fixture in the rank."""

    key: int


class Sent(NamedTuple):
    """An argument that is one of the values sent from the driver."""

    position: int


class Proxied(NamedTuple):
    """An argument that stays in the driver, and that ranks use through a proxy."""

    number: int


class Special(NamedTuple):
    name: str  # "world" or "request"


Argument = Built | Sent | Proxied | Special


class Recipe(NamedTuple):
    """How to build one fixture."""

    key: int
    name: str
    scope: str
    function: Sent
    is_method: bool
    arguments: dict[str, Argument]
    param: Sent | None
    node: Proxied
    seed: int


class Watch(NamedTuple):
    """A rank tells the driver ``key`` if the test changes this."""

    key: int
    target: Sent | None  # None is the test's instance
    name: str | None  # an attribute of the target, or None for the target itself
    spares_models: bool  # changes inside modules and optimizers do not count


class Loss(NamedTuple):
    """Something that pickling may have dropped. A rank tells the driver ``key`` if it matters."""

    key: int
    value: Any
    what: str
    if_missing: str | None = None  # only if the copy lacks this attribute
    if_gradient: bool = False  # only if a gradient reaches the copy


class Delivery(NamedTuple):
    """Fixtures to build, and the values that they and ``wanted`` refer to."""

    # One pickle, so that an optimizer still shares its model's parameters. Its last entry is a
    # list of Loss.
    values: Parcel
    recipes: list[Recipe]
    wanted: dict[str, Argument]
    watches: list[Watch]


class Test(NamedTuple):
    """All that a rank needs to set one test up."""

    node_id: str
    node: Proxied
    seed: int
    options: Options
    definition: Parcel  # the module, the class and the function
    delivery: Delivery
    # What the driver's fixtures set on the module, the class and the instance.
    attributes: list[tuple[Sent | None, str, Sent]]


class Example(NamedTuple):
    drawn: Parcel
    take_notes: bool


class Observations(NamedTuple):
    events: dict[str, Any]
    targets: dict[str, float]


@dataclasses.dataclass(frozen=True)
class SetUp(Task):
    """Build the test's fixtures."""

    begins_test = may_leave_work = True
    test: Test


@dataclasses.dataclass(frozen=True)
class Call(Task):
    """Run the body, or one example. The plugin decides whether a failure retires the ranks."""

    may_fail = True
    test: Test | None  # if there was no fixture to build, which saves a round trip
    example: Example | None
    ends_test: bool

    @property
    def begins_test(self) -> bool:  # type: ignore[override]
        return self.test is not None


@dataclasses.dataclass(frozen=True)
class TearDown(Task):
    """Finalize one fixture or, without a key, what the body gave to ``request.addfinalizer``."""

    may_leave_work = True  # the next fixture may be the one that waits
    key: int | None


class End(Task):
    """Undo the test, and check what it has left."""


class Abandon(Task):
    """End a test on ranks that will serve no other, so that only its finalizers matter."""


class Unsent:
    """Stands for an attribute that could not be pickled. It matters only if a rank uses it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise PicklingError(self._reason)

    __getattr__ = __call__ = __bool__ = __enter__ = __exit__ = __iter__ = __getitem__ = _refuse
    __eq__ = __ne__ = __len__ = __contains__ = _refuse
    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[object, ...]:
        return Unsent, (self._reason,)
