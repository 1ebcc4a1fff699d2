"""Deciding where each fixture runs.

pytest still resolves, orders, caches and finalizes every fixture in the driver. For one that
belongs in the ranks it gets a ``RankFixture`` as the value, and the ranks build the real one.
"""

import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import pytest

from harness import seeds
from harness.driver.crew import Crew
from harness.fixture_decorators import chosen_process

# They patch or watch the process that they run in.
_PROCESS_LOCAL = frozenset(
    {
        "monkeypatch",
        "capsys",
        "capsysbinary",
        "capteesys",
        "capfd",
        "capfdbinary",
        "caplog",
        "recwarn",
        "mocker",
        "class_mocker",
        "module_mocker",
        "package_mocker",
        "session_mocker",
    }
)
NO_PARAM = object()
_keys = itertools.count()


class _LivesInRanks:
    """A placeholder, which explains itself to code in the pytest process that uses it."""

    name: str

    def __getattr__(self, attribute: str) -> NoReturn:
        raise AttributeError(
            f"the fixture {self.name!r} exists only inside ranks, but the pytest process used it. "
            "Take it as an argument, in a test marked with @pytest.mark.ranks or in its fixtures."
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"it holds the fixture {self.name!r}, which exists only inside ranks")

    def __repr__(self) -> str:
        return f"<{self.name} of each rank>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # or Hypothesis would list a dataclass's fields


class _World(_LivesInRanks):
    name = "world"


WORLD = _World()


@dataclasses.dataclass(eq=False, repr=False)
class RankFixture(_LivesInRanks):
    """What pytest caches as the value of a fixture that ranks build, and how to build it."""

    name: str
    scope: str
    function: Any
    arguments: dict[str, object]
    param: object
    node: object
    seed: int
    key: int = dataclasses.field(default_factory=_keys.__next__)
    begun_on: weakref.WeakSet[Crew] = dataclasses.field(default_factory=weakref.WeakSet)
    built_on: weakref.WeakSet[Crew] = dataclasses.field(default_factory=weakref.WeakSet)
    # From its teardown on ranks that were stopped early. They are raised when pytest tears it down.
    late_errors: list[BaseException] = dataclasses.field(default_factory=list)

    def with_dependencies(self) -> Iterator["RankFixture"]:
        for value in self.arguments.values():
            if isinstance(value, RankFixture):
                yield from value.with_dependencies()
        yield self


def definitions(item: pytest.Item) -> Mapping[str, Sequence[pytest.FixtureDef[Any]]]:
    """Each fixture name that the item needs, with its definitions, the winning one last."""
    return getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})


def needs_world(item: pytest.Item) -> bool:
    """Whether the item asks for our ``world``, as opposed to a project's own of that name."""
    if "world" not in getattr(item, "fixturenames", ()):
        return False
    for definition in reversed(definitions(item).get("world", ())):
        if definition.func.__module__ == "harness.plugin":
            return True
        if "world" not in definition.argnames:
            break
    return False


def prefers_ranks(definition: pytest.FixtureDef[Any]) -> bool:
    process = chosen_process(definition.func)
    return process == "ranks" or (process is None and definition.argname in _PROCESS_LOCAL)


def is_plugins_autouse(definition: pytest.FixtureDef[Any], packages: frozenset[str]) -> bool:
    module = getattr(inspect.unwrap(definition.func), "__module__", None) or ""
    return definition._autouse and not definition.baseid and module.partition(".")[0] in packages


def seed_for(definition: pytest.FixtureDef[Any]) -> int:
    return seeds.derive(definition.baseid, definition.argname)


class FixturePlacement:
    """Where the fixtures of one marked test run."""

    def __init__(self, item: pytest.Item, plugin_packages: frozenset[str]) -> None:
        self._item = item
        self._plugin_packages = plugin_packages
        # Fixtures that the driver needs for real, and that the ranks build too.
        self.twins: dict[str, RankFixture] = {}

    def place(
        self, definition: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> RankFixture | None:
        """The ranks' share of this fixture, if any. The driver runs ``twins`` as well."""
        name = definition.argname
        values = {argument: request.getfixturevalue(argument) for argument in definition.argnames}
        absent = [
            argument for argument, value in values.items() if isinstance(value, _LivesInRanks)
        ]
        if chosen_process(definition.func) == "driver":
            if absent:
                pytest.fail(
                    f"the fixture {name!r} is marked @harness.on_driver but needs {absent[0]!r}, "
                    "which exists only inside ranks. Remove the decorator or that argument.",
                    pytrace=False,
                )
            return None
        wants_ranks = prefers_ranks(definition) or self._is_users_autouse(definition)
        needed_here = not absent and name in self.needed_in_driver
        built_on_twin = not needed_here and any(argument in self.twins for argument in values)
        if not (absent or wants_ranks or built_on_twin):
            return None
        fixture = RankFixture(
            name,
            request.scope,
            definition.func,
            {argument: self.twins.get(argument, value) for argument, value in values.items()},
            getattr(request, "param", NO_PARAM),
            request.node,
            seed_for(definition),
        )
        if needed_here and request.scope == "function" and chosen_process(definition.func) is None:
            self.twins[name] = fixture
        return fixture

    def _is_users_autouse(self, definition: pytest.FixtureDef[Any]) -> bool:
        is_autouse = definition._autouse and definition.scope == "function"
        return is_autouse and not is_plugins_autouse(definition, self._plugin_packages)

    @functools.cached_property
    def needed_in_driver(self) -> set[str]:
        """Installed plugins' autouse fixtures, ``@on_driver`` ones, and all that those need."""
        chains = definitions(self._item)
        pending = [
            name
            for name, chain in chains.items()
            if chosen_process(chain[-1].func) == "driver"
            or is_plugins_autouse(chain[-1], self._plugin_packages)
        ]
        needed = set()
        while pending:
            if (name := pending.pop()) not in needed:
                needed.add(name)
                pending += [each for link in chains.get(name, ()) for each in link.argnames]
        return needed
