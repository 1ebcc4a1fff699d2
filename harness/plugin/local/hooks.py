"""Where the harness steps into collection, set-up, the call and teardown."""

import contextlib
import functools
import importlib.util
import os
import sys
import unittest
from collections.abc import Generator, Iterator
from typing import Any, NoReturn

import pytest

from harness import seeds
from harness.driver import fleet, sharing
from harness.errors import DeviceUnavailable, NodeLost, PicklingError
from harness.plugin.common import messages
from harness.plugin.common.finalizers import raise_all
from harness.plugin.common.plans import STATE_MACHINE_REFUSAL
from harness.plugin.common.verdicts import is_early_exit
from harness.plugin.local.arguments.copies import warn_of_lost_changes
from harness.plugin.local.arguments.proxies import ProxyTable
from harness.plugin.local.collection import marker
from harness.plugin.local.collection.testcases import RankTestCase
from harness.plugin.local.fixtures import placement
from harness.plugin.local.integrations.snapshots import SnapshotWriter
from harness.plugin.local.running import line_coverage
from harness.plugin.local.running.capture import Capture
from harness.plugin.local.running.execution import RankTest, seed_of
from harness.plugin.local.running.session import SessionMirror
from harness.plugin.local.running.state import SessionState
from harness.plugin.local.settings import Settings


class Plugin:
    """pytest's hooks for the marker. It owns the ``SessionState``, in the pytest process."""

    def __init__(
        self, config: pytest.Config, settings: Settings, snapshots: SnapshotWriter
    ) -> None:
        self._config = config
        self._settings = settings
        self._snapshots = snapshots
        self._used_by_marked: set[pytest.FixtureDef[Any]] = set()
        # Wide fixtures that run in ranks for marked tests and in the driver for the others.
        self._in_both_processes: dict[pytest.FixtureDef[Any], tuple[Any, bool]] = {}
        self._has_marked = False
        self._placeholders: dict[pytest.FixtureDef[Any], placement.RankFixture] = {}
        self._driver_is_seeded = False
        self.state = state = SessionState(
            fleet.Fleet(settings.fleet), ProxyTable(), Capture(config)
        )
        self._mirror = SessionMirror(config, state.proxies)
        state.fleet.initializer = self._mirror.initializer
        state.fleet.handlers = {
            messages.UseObject: state.proxies.serve,
            messages.RewriteAsserts: self._mirror.rewritten,
            messages.Logged: state.capture.log,
            messages.SnapshotSeen: snapshots.hear,
            messages.Covered: line_coverage.add,
        }
        closing = contextlib.ExitStack()
        closing.enter_context(self._mirror.installed())
        closing.enter_context(fleet.activated(state.fleet))
        config.add_cleanup(closing.close)

    # Collection

    def pytest_sessionstart(self) -> None:
        for name in self._settings.fleet.preload:
            package = name.partition(".")[0]
            if package not in sys.modules and importlib.util.find_spec(package) is None:
                raise pytest.UsageError(
                    f"--harness-preload: no module named {package!r}. It must be installed, or "
                    "in a folder that pytest's pythonpath option names."
                )

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        try:
            variants = marker.variants(metafunc.definition, self._settings)
        except (TypeError, ValueError):
            return  # reported at set-up, as this test's error, so that the others still run
        if variants:
            metafunc.fixturenames.append(marker.PARAMETER)
            metafunc.parametrize(marker.PARAMETER, variants, ids=[each.id for each in variants])

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if (chosen := self._settings.devices) is None:
            return

        def is_chosen(item: pytest.Item) -> bool:
            variant = marker.variant_if_any(item, self._settings)
            return variant is None or variant.options.world.device in chosen

        if others := [item for item in items if not is_chosen(item)]:
            self._config.hook.pytest_deselected(items=others)
            items[:] = filter(is_chosen, items)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._mirror.register_modules(session.items)
        marked = [item for item in session.items if item.get_closest_marker("ranks")]
        self._has_marked = bool(marked)
        for item in marked:
            for chain in placement.definitions(item).values():
                self._used_by_marked.update(chain)
        is_running = marked and not self._config.getoption("collectonly")
        if is_running and os.environ.get("EXPECTTEST_ACCEPT"):
            self._snapshots.take_over_from_expecttest()

    # Set-up

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Prepare a marked test, after skip marks are read and before any fixture is."""
        is_marked = item.get_closest_marker("ranks") is not None
        machine = getattr(getattr(item, "obj", None), "_hypothesis_state_machine_class", None)
        if machine and (
            is_marked or "ranks" in [m.name for m in getattr(machine, "pytestmark", [])]
        ):
            _refuse(STATE_MACHINE_REFUSAL)
        for definition, (request, was_marked) in list(self._in_both_processes.items()):
            if was_marked != is_marked and definition.argname in placement.definitions(item):
                del self._in_both_processes[definition]
                definition.finish(request)
        if is_marked:
            self.state.test = self._prepare(item)
            self._driver_is_seeded = False
        elif placement.needs_world(item):
            _refuse(
                "the fixture 'world' exists only inside ranks, and this test has none. "
                "Add @pytest.mark.ranks(2) to the test, its class or its module."
            )

    def _prepare(self, item: pytest.Item) -> RankTest:
        try:
            options = marker.variant_of(item, self._settings).options
        except (TypeError, ValueError) as error:
            _refuse(f"@pytest.mark.ranks: {error}")
        is_case = isinstance(item, pytest.Function) and isinstance(item.instance, unittest.TestCase)
        if not isinstance(item, pytest.Function) or is_case != isinstance(item, RankTestCase):
            _refuse(
                "@pytest.mark.ranks works on functions and methods. Elsewhere, call harness.run."
            )
        if hasattr(item.function, "hypothesis") and hasattr(item.function, "__wrapped__"):
            _refuse(
                "a decorator above @given would run in the pytest process and not in the ranks. "
                "Move it below @given."
            )
        try:
            sharing.require_gpus(options.world, self.state.fleet.machines)
        except DeviceUnavailable as shortage:
            raise pytest.skip.Exception(str(shortage), _use_item_location=True) from None
        places = placement.FixturePlacement(item, self._plugin_packages)
        return RankTest(item, options, seed_of(item, self._settings.seed), self.state, places)

    @functools.cached_property
    def _plugin_packages(self) -> frozenset[str]:
        installed = self._config.pluginmanager.list_plugin_distinfo()
        names = (getattr(plugin, "__name__", type(plugin).__module__) for plugin, _ in installed)
        return frozenset(name.partition(".")[0] for name in names)

    @pytest.hookimpl(wrapper=True, specname="pytest_fixture_setup")
    def pytest_fixture_setup_choosing_its_process(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, object, object]:
        test = self.state.test
        is_wide = request.scope != "function"
        if is_wide and placement.prefers_ranks(fixturedef):
            self._in_both_processes[fixturedef] = request, test is not None
        if test is not None and (fixture := test.placement.place(fixturedef, request)) is not None:
            request.addfinalizer(functools.partial(self.state.tear_down, fixture, test.options))
            if test.placement.twins.get(fixture.name) is not fixture:
                self._placeholders[fixturedef] = fixture
            return (yield)
        self._seed_driver_for(fixturedef, request.scope)
        # A wide fixture that an unmarked test sets up may later serve a marked one.
        if test is None and not (is_wide and self._has_marked):
            return (yield)
        is_plugins = placement.is_plugins_autouse(fixturedef, self._plugin_packages)
        return (yield from self.state.driver_fixtures.watch(fixturedef, request, is_plugins))

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any], request: Any) -> object:
        """Give pytest a placeholder for a fixture that runs only in the ranks."""
        if (fixture := self._placeholders.pop(fixturedef, None)) is not None:
            fixturedef.cached_result = (fixture, fixturedef.cache_key(request), None)
        return fixture

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self.state.driver_fixtures.forget(fixturedef)

    def _seed_driver_for(self, definition: pytest.FixtureDef[Any], scope: str) -> None:
        """Seed this process before a fixture's set-up.

        Values sent to the ranks must not depend on which tests ran before.
        """
        if definition._autouse or definition.func.__module__.startswith(("_pytest.", "harness.")):
            return
        if scope != "function" and definition in self._used_by_marked:
            seeds.seed_all(placement.seed_for(definition))
        elif scope == "function" and self.state.test and not self._driver_is_seeded:
            self._driver_is_seeded = True
            seeds.seed_all(self.state.test.seed)

    @pytest.hookimpl(trylast=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_in_ranks(self, item: pytest.Item) -> None:
        if self._has_marked:
            warn_of_lost_changes(item, self.state.driver_fixtures.unsettled_for(item))
        if (test := self.state.test) is None or self._config.getoption("setupplan", False):
            return
        if "request" in test.argument_names:
            item.addfinalizer(test.run_finalizers)
        with self._phase(item, "setup"):
            try:
                test.set_up()
            except PicklingError as error:
                _refuse(f"{type(error).__name__}: {error}")

    # The call and teardown

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        __tracebackhide__ = True
        if (test := self.state.test) is None:
            return None
        try:
            if hasattr(pyfuncitem.function, "hypothesis"):
                from harness.plugin.local.integrations import hypothesis_bridge

                hypothesis_bridge.run(test, self._settings)
            else:
                test.call()
        except BaseException as error:
            # A kernel's error stays with its process, and a body that left early never met it.
            if not is_early_exit(error) or test.options.world.kind.is_hardware:
                test.booking.retire()
            raise
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        with self._phase(item, "call"):
            yield
        if self.state.test is not None and not self.state.test.was_called:
            _refuse("another plugin ran this test in the pytest process, and not on its ranks.")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if (test := self.state.test) is not None:
            test.note_missed_effects()  # now, while its fixtures are still set up
        with self._phase(item, "teardown"):
            errors = []
            try:
                yield
            except BaseException as error:
                errors.append(error)
            if (test := self.state.test) is not None:
                for step in (test.finish, test.give_warnings):
                    try:
                        step()
                    except BaseException as error:
                        errors.append(error)
                self.state.test = None
            raise_all(errors)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        result = yield
        try:
            for host in self.state.fleet.machines.hosts:
                host.check()
        except NodeLost as error:
            pytest.exit(str(error), pytest.ExitCode.INTERRUPTED)  # which still prints the report
        return result

    @contextlib.contextmanager
    def _phase(self, item: pytest.Item, when: str) -> Iterator[None]:
        is_marked = self.state.test is not None
        try:
            yield
        finally:
            self.state.capture.attach(item, when)
            if is_marked:  # each rank recorded its own copy
                seen = item.user_properties
                seen[:] = {repr(each): each for each in seen}.values()


def _refuse(message: str) -> NoReturn:
    raise pytest.fail.Exception(message, pytrace=False) from None
