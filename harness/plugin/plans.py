"""What the plugin tells a rank about a session, a test and an example."""

from typing import Any, NamedTuple, NoReturn

from harness.errors import PicklingError
from harness.options import Options
from harness.wire.messages import Update
from harness.wire.parcels import Parcel

STATE_MACHINE_REFUSAL = (
    "Hypothesis state machines cannot run on ranks, because each rank would choose its own steps. "
    "Use @given with st.data(), and draw the next step in a loop."
)


class Session(NamedTuple):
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


class Lent(NamedTuple):
    """An argument that stays in the driver, and that ranks use from afar."""

    number: int


class Special(NamedTuple):
    name: str  # "world" or "request"


Argument = Built | Sent | Lent | Special


class Recipe(NamedTuple):
    """How to build one fixture."""

    key: int
    name: str
    scope: str
    function: Sent
    is_method: bool
    arguments: dict[str, Argument]
    param: Sent | None
    node: Lent
    seed: int


class Delivery(NamedTuple):
    """Fixtures to build, and the values that they and ``wanted`` refer to."""

    values: Parcel  # one pickle, so that an optimizer still shares its model's parameters
    recipes: list[Recipe]
    wanted: dict[str, Argument]


class Test(NamedTuple):
    update: Update
    node_id: str
    node: Lent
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


class Unsent:
    """Stands for an attribute that could not be pickled. It matters only if a rank uses it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise PicklingError(self._reason)

    __getattr__ = __call__ = __bool__ = __enter__ = __exit__ = __iter__ = __getitem__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Unsent, (self._reason,)
