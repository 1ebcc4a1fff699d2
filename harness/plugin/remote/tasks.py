"""The tasks that the plugin sends to a rank: one test's set-up, call and teardown."""

import contextlib
import functools
import logging
import os
import sys
import types
import unittest
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from _pytest import logging as pytest_logging

from harness import seeds
from harness.plugin.common import messages, plans, sources
from harness.plugin.common.finalizers import run_finalizers
from harness.plugin.common.verdicts import is_early_exit
from harness.plugin.remote import session
from harness.plugin.remote.fixtures import FixtureStore, NodeFinalizers, TestContext, assigned
from harness.plugin.remote.standins import DriverObject, finalizers_by_key
from harness.plugin.remote.subtests import Subtests
from harness.plugin.remote.watches import Watches
from harness.rank.bodies import run_body
from harness.rank.runtime import Runtime, performer

_store_of = functools.cache(FixtureStore)
_test: "_Test | None" = None


@performer.register
def _set_up(task: plans.SetUp, runtime: Runtime) -> None:
    _open_test(task.test, runtime, "setup")


def _open_test(plan: plans.Test, runtime: Runtime, when: str) -> None:
    global _test
    _close_test(runtime)
    with runtime.link.untimed_imports():
        test, values = _Test(runtime, plan), plan.delivery.values.open()
    _test = test
    with test.phase(when):
        test.set_up(values)


@performer.register
def _call(task: plans.Call, runtime: Runtime) -> plans.Observations | None:
    if task.test is not None:  # with no fixture to build, so nothing would see a phase of its own
        _open_test(task.test, runtime, "call")
    assert _test is not None
    try:
        with _test.phase("call"):
            observations = _test.call(task.example)
    except BaseException:
        if task.ends_test:
            _abandon(plans.Abandon(), runtime)
        raise
    if task.ends_test:
        _end(plans.End(), runtime)
    return observations


@performer.register
def _tear_down(task: plans.TearDown, runtime: Runtime) -> None:
    store, key = _store_of(runtime), task.key
    if key is not None and store.is_wide(key):
        run_finalizers(
            [functools.partial(store.tear_down_wide, key), lambda: _end(plans.End(), runtime)]
        )
        return
    with _test.phase("teardown") if _test else contextlib.nullcontext():
        if key in finalizers_by_key:
            run_finalizers(finalizers_by_key.pop(key))
        elif _test is not None:
            store.test.finalizers.run_down_to(key)


@performer.register
def _end(task: plans.End, runtime: Runtime) -> None:
    _abandon(plans.Abandon(), runtime)
    runtime.synchronize()  # for what teardown launched
    runtime.check_for_leaks()


@performer.register
def _abandon(task: plans.Abandon, runtime: Runtime) -> None:
    try:
        if _test is not None:
            _store_of(runtime).test.finalizers.run_all()
    finally:
        _close_test(runtime)


def _close_test(runtime: Runtime) -> None:
    global _test
    test, _test = _test, None
    if test is not None:
        test.close()
    runtime.end_test()


class _Test:
    """The marked test that this rank is running, from its set-up to its end."""

    def __init__(self, runtime: Runtime, plan: plans.Test) -> None:
        self._runtime = runtime
        self._plan = plan
        self._session = session.joined()
        self._store = _store_of(runtime)
        self._exit = contextlib.ExitStack()
        self._caplog: pytest_logging.LogCaptureHandler | None = None
        self._when = ""
        self._arguments: dict[str, object] = {}
        self._rewind_generators: Callable[[], None] | None = None

        module, cls, name, function, binding = plan.definition.open()
        is_test_case = cls is not None and issubclass(cls, unittest.TestCase)
        instance = cls and (cls(name) if is_test_case else cls())
        if binding is not None:
            function = types.MethodType(function, instance if binding == "self" else cls)
        self._subtests = Subtests(runtime.link)
        if is_test_case:
            vars(instance)["subTest"] = self._subtests.run
        finalizers = NodeFinalizers()
        node = DriverObject(
            runtime.link,
            plan.node.number,
            nodeid=plan.node_id,
            stash=pytest.Stash(),
            addfinalizer=finalizers.add,
            config=self._session.config,
            module=module,
            cls=cls,
            instance=instance,
            function=function,
            obj=function,
        )
        self._context = TestContext(
            self._session.config,
            node,
            module,
            cls,
            instance,
            function,
            finalizers,
            Watches(instance),
        )
        self._store.test = self._context
        self._session.conftests = sources.conftests_of(module)
        if "hypothesis" in sys.modules:
            from harness.plugin.remote import examples

            examples.refuse_state_machines()

    def set_up(self, values: list[Any]) -> None:
        plan, store, context = self._plan, self._store, self._context
        for owner, name, value in plan.attributes:
            if owner is None:
                setattr(context.instance, name, values[value.position])
            else:
                context.attributes.append((values[owner.position], name, values[value.position]))
        self._exit.enter_context(assigned(context.attributes))
        context.watches.add(plan.delivery, values)
        recipes = plan.delivery.recipes
        for arguments in (plan.delivery.wanted, *(recipe.arguments for recipe in recipes)):
            sent = {name: a for name, a in arguments.items() if isinstance(a, plans.Sent)}
            self._context.known |= store.resolve({**sent}, values, None)
        for recipe in recipes:
            if recipe.scope != "function":
                store.build(recipe, values)
        self._runtime.begin_test(plan.seed, plan.options)
        if recipes or "request" in plan.delivery.wanted:
            self._prepare_caplog()
        for recipe in recipes:
            store.build(recipe, values)
        context.finalizers.begin_section(None)
        self._arguments = store.resolve(plan.delivery.wanted, values, store.request_for_test())

    def call(self, example: plans.Example | None) -> plans.Observations | None:
        if example is None:
            self._run_body()
            return None
        from harness.plugin.remote import examples

        # Every example starts from the same random state, or shrinking could not replay it.
        if self._rewind_generators is None:
            self._rewind_generators = seeds.save_all()
        else:
            self._rewind_generators()
            self._runtime.interceptor.begin_epoch()
        return examples.run(self._runtime, example, self._run_body)

    def close(self) -> None:
        if keys := self._context.watches.take_keys():
            self._runtime.link.tell(messages.CopiesChanged(keys))
        self._exit.close()
        del self._store.test

    @contextlib.contextmanager
    def phase(self, when: str) -> Iterator[None]:
        if when != self._when:
            self._when = when
            os.environ["PYTEST_CURRENT_TEST"] = f"{self._plan.node_id} ({when})".replace("\0", "")
            self._start_caplog_phase()
        try:
            with self._subtests.reported():
                yield
        except BaseException as error:
            if is_early_exit(error):
                self._session.warn_of_stray_errors()
            raise
        self._session.warn_of_stray_errors()

    def _run_body(self, **drawn: object) -> None:
        with self._runtime.on_the_device(self._plan.node_id):
            result = run_body("the test", self._context.function, **self._arguments, **drawn)
        if result is not None:
            message = (
                f"Test functions should return None, but {self._plan.node_id} returned "
                f"{type(result)!r}. Did you mean to use `assert` instead of `return`?"
            )
            warnings.warn(pytest.PytestReturnNotNoneWarning(message), stacklevel=1)

    def _prepare_caplog(self) -> None:
        """What pytest's logging plugin keeps on the item for the ``caplog`` fixture."""
        plan = self._session.plan
        self._caplog = handler = pytest_logging.LogCaptureHandler()
        handler.setFormatter(logging.Formatter(plan.log_format))
        self._exit.enter_context(pytest_logging.catching_logs(handler, plan.log_level))
        self._context.node.stash[pytest_logging.caplog_handler_key] = handler
        self._context.node.stash[pytest_logging.caplog_records_key] = {}
        self._start_caplog_phase()

    def _start_caplog_phase(self) -> None:
        if self._caplog is not None:
            self._caplog.reset()
            records = self._context.node.stash[pytest_logging.caplog_records_key]
            records[self._when] = self._caplog.records
