"""The fixtures that run in the pytest process, and the warning when ranks miss what they do."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import pytest

from harness.fixture_decorators import chosen_process
from harness.plugin.common.contents import mutable_parts
from harness.plugin.common.reach import Attribute, Reach
from harness.plugin.local.effects import ABSENT, Effects, EffectWatcher
from harness.plugin.local.teardowns import reach_of_teardown

# The fixtures through which pytest calls setUpClass and its like, with the user's name for each.
_XUNIT = {
    "_unittest_setUpClass_fixture": "setUpClass",
    "_xunit_setup_class_fixture": "setup_class",
    "_xunit_setup_module_fixture": "setup_module",
}
_MOST_LISTED = 5


@dataclasses.dataclass(eq=False)
class DriverFixture:
    """One fixture that is set up in the pytest process, until it is torn down."""

    name: str
    is_wide: bool
    is_settled: bool  # the user chose @on_driver, or it is a plugin's own, so there is no doubt
    value: object
    effects: Effects
    teardown: Reach
    # What an earlier test changed in its copy: the value (None) or an attribute, and which test.
    changed_by: dict[str | None, pytest.Item] = dataclasses.field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.name if self.name in _XUNIT.values() else f"the fixture {self.name!r}"

    @property
    def advice(self) -> str:
        if self.name in _XUNIT.values():
            return (
                "Move that to a fixture marked @harness.on_ranks, or mark the function "
                "@harness.on_driver if it is meant so."
            )
        return (
            "Mark it @harness.on_ranks to run it in each rank, or @harness.on_driver if it is "
            "meant so."
        )

    @functools.cached_property
    def value_parts(self) -> dict[int, object]:
        return {id(part): part for part in mutable_parts(self.value)}

    @functools.cached_property
    def teardown_parts(self) -> dict[int, object]:
        return {id(part): part for part in mutable_parts(*self.teardown.objects.values())}


class DriverFixtures:
    """Watches fixtures' set-up in the pytest process, for one session."""

    def __init__(self) -> None:
        # What fixtures have assigned to, each with its value before that.
        self.assigned: dict[Attribute, object] = {}
        self._active: dict[pytest.FixtureDef[Any], DriverFixture] = {}

    def watch(
        self, definition: pytest.FixtureDef[Any], request: pytest.FixtureRequest, is_plugins: bool
    ) -> Generator[None, object, object]:
        """Wraps the set-up, as a hook's wrapper does."""
        name = _XUNIT.get(re.sub(r"_fixture_.*", "_fixture", definition.argname))
        if name is None and definition.func.__module__.startswith(("_pytest.", "harness.")):
            return (yield)
        node = request.node
        context = [getattr(node, each, None) for each in ("module", "cls", "instance")]
        arguments = [request.getfixturevalue(argument) for argument in definition.argnames]
        arguments.append(getattr(request, "param", None))
        given = [
            attribute
            for other in self._active.values()
            if any(other.value is argument for argument in arguments)
            for attribute in other.effects.exposed
        ]
        function = definition.func
        watcher = EffectWatcher(function, context, arguments, given)
        stacks = [definition._finalizers, request.session._setupstate.stack[node][0]]
        lengths = [*map(len, stacks)]

        value = yield

        added = [each for stack, old in zip(stacks, lengths, strict=True) for each in stack[old:]]
        if name == "setUpClass":
            added += [functools.partial(f, *a, **k) for f, a, k in request.cls._class_cleanups]
        teardown = reach_of_teardown(added, context)
        effects = watcher.effects(value, has_teardown=teardown.does_anything)
        for attribute, before in effects.replaced.items():
            self.assigned.setdefault(attribute, before)
        hooks = inspect.getclosurevars(function).nonlocals.values() if name else ()
        is_chosen = any(chosen_process(each) == "driver" for each in (function, *hooks))
        self._active[definition] = DriverFixture(
            name or definition.argname,
            request.scope != "function",
            is_plugins or is_chosen,
            value,
            effects,
            teardown,
        )
        return value

    def forget(self, definition: pytest.FixtureDef[Any]) -> None:
        self._active.pop(definition, None)

    def in_doubt(self) -> list[DriverFixture]:
        """Those that are set up, unless it is settled that they belong in this process.

        A wide one that an earlier test asked for is still in force for the running test.
        """
        return [fixture for fixture in self._active.values() if not fixture.is_settled]

    def in_doubt_for(self, item: pytest.Item) -> list[DriverFixture]:
        """Only those that the item uses."""
        used = getattr(getattr(item, "_request", None), "_fixture_defs", {})
        names = {fixture: definition.argname for definition, fixture in self._active.items()}
        return [fixture for fixture in self.in_doubt() if names[fixture] in used]

    def attributes_for(self, item: pytest.Function) -> Iterator[Attribute]:
        """Those of the test's module and class that fixtures have set. Ranks are sent these."""
        owners = owners_of(item)
        for attribute, original in self.assigned.items():
            if attribute.owner in owners and not attribute.name.startswith("__"):
                now = vars(attribute.owner).get(attribute.name, ABSENT)
                if now is not original and now is not ABSENT:
                    yield attribute


def owners_of(item: pytest.Function) -> tuple[Any, ...]:
    return item.module, *getattr(item.cls, "__mro__", ())


def missed_effects(fixtures: Iterable[DriverFixture], sent: set[Attribute]) -> Iterator[str]:
    """A message for each fixture that changed more than the attributes that ranks were sent."""
    for fixture in fixtures:
        effects = fixture.effects
        missed = [
            *effects.settings,
            *(str(each) for each in (*effects.replaced, *effects.mutated) if each not in sent),
        ]
        if missed:
            missed[_MOST_LISTED:] = ["more"] * (len(missed) > _MOST_LISTED)
            yield (
                f"{fixture.label} changed {', '.join(missed)} in the pytest process, and the ranks "
                f"ran this test without that change. {fixture.advice}"
            )
