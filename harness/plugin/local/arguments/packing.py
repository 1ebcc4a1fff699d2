"""Packing a test's arguments, and the recipes of its fixtures, for the ranks."""

import inspect
from collections.abc import Iterable

import pytest

from harness.driver.crew import Crew
from harness.errors import PicklingError
from harness.plugin.common import plans
from harness.plugin.local.arguments.losses import LossFinder
from harness.plugin.local.arguments.proxies import ProxyTable
from harness.plugin.local.fixtures.placement import NO_PARAM, WORLD, RankFixture
from harness.wire.parcels import pack, pack_for_all_ranks

# pytest's own fixtures that report to, or read from, the session.
_LENT = frozenset(
    {
        "cache",
        "pytestconfig",
        "record_property",
        "record_testsuite_property",
        "record_xml_attribute",
        "tmp_path_factory",
        "tmpdir_factory",
    }
)
_ADVICE = (
    "It is made in the pytest process and sent to the ranks. Make it in a fixture marked "
    "@harness.on_ranks, or mark the fixture that needs it @harness.on_driver."
)


class Packer:
    """Collects one delivery for one crew, in the pytest process."""

    def __init__(self, crew: Crew, proxies: ProxyTable) -> None:
        self._crew = crew
        self._proxies = proxies
        self.values: list[tuple[str, object]] = []  # with their labels
        self.watches: list[plans.Watch] = []
        self.losses = LossFinder()
        self._sent: dict[int, plans.Sent] = {}  # by the value's id
        self._recipes: dict[RankFixture, plans.Recipe] = {}

    @property
    def fixtures(self) -> list[RankFixture]:
        return list(self._recipes)

    def add_fixtures(self, fixtures: Iterable[RankFixture]) -> None:
        for fixture in (each for top in fixtures for each in top.with_dependencies()):
            if fixture not in self._recipes and self._crew not in fixture.built_on:
                self._recipes[fixture] = self._recipe(fixture)

    def argument(self, name: str, value: object) -> plans.Argument:
        if value is WORLD:
            return plans.Special("world")
        if isinstance(value, pytest.FixtureRequest):
            return plans.Special("request")
        if isinstance(value, RankFixture):
            self.add_fixtures([value])
            return plans.Built(value.key)
        if name in _LENT:
            return self._proxies.register(value)
        return self.send(f"the value of the fixture or parameter {name!r}", value)

    def send(self, label: str, value: object) -> plans.Sent:
        if id(value) not in self._sent:
            self._sent[id(value)] = plans.Sent(len(self.values))
            self.values.append((label, value))
        return self._sent[id(value)]

    def send_if_possible(self, label: str, value: object) -> plans.Sent:
        try:
            if id(value) not in self._sent:
                pack(value, label, _ADVICE)
        except PicklingError as error:
            value = plans.Unsent(str(error))
        return self.send(label, value)

    def finish(self, wanted: dict[str, plans.Argument]) -> plans.Delivery:
        try:
            entries = [*(value for _, value in self.values), self.losses.suspects]
            values = pack_for_all_ranks(
                entries, "a fixture's value or a parameter", reducer=self.losses
            )
        except PicklingError:
            for label, value in self.values:
                pack(value, label, _ADVICE)
            raise
        return plans.Delivery(values, list(self._recipes.values()), wanted, self.watches)

    def _recipe(self, fixture: RankFixture) -> plans.Recipe:
        function = fixture.function
        is_method = inspect.ismethod(function) and not isinstance(function.__self__, type)
        # A test class's fixture is bound again, to the rank's instance. A plugin object's is not.
        is_method = is_method and isinstance(_instance_of(fixture.node), type(function.__self__))
        return plans.Recipe(
            fixture.key,
            fixture.name,
            fixture.scope,
            self.send(
                f"the fixture {fixture.name!r}", function.__func__ if is_method else function
            ),
            is_method,
            {name: self.argument(name, value) for name, value in fixture.arguments.items()},
            None
            if fixture.param is NO_PARAM
            else self.send(f"the param of the fixture {fixture.name!r}", fixture.param),
            self._proxies.register(fixture.node),
            fixture.seed,
        )


def _instance_of(node: object) -> object:
    return getattr(node, "instance", None)
