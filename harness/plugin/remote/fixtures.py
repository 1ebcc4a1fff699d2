"""Building and finalizing fixtures inside a rank, as the driver directs."""

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from harness.plugin import plans
from harness.plugin.remote.standins import DriverObject
from harness.rank.runtime import Runtime
from harness.rank.scopes import Scope


@dataclasses.dataclass
class TestContext:
    """What ``request`` knows about the running test."""

    __test__ = False

    config: Any
    node: Any
    module: types.ModuleType
    cls: type | None
    instance: object
    function: Callable[..., Any]
    finalizers: list[Callable[[], object]] = dataclasses.field(default_factory=list)
    known: dict[str, object] = dataclasses.field(default_factory=dict)  # sent values, by name


class RankRequest:
    """The ``request`` fixture in a rank."""

    def __init__(
        self,
        store: "FixtureStore",
        test: TestContext,
        finalizers: list[Callable[[], object]],
        recipe: plans.Recipe | None = None,
    ) -> None:
        self.fixturename = recipe and recipe.name
        self.scope = recipe.scope if recipe else "function"
        self.config = test.config
        self.module = test.module
        self.cls = test.cls
        self.function = test.function
        self.instance = test.instance if self.scope == "function" else None
        is_own = recipe is None or recipe.scope == "function"
        self.node = test.node if is_own or not recipe else store.borrow(recipe.node)
        self.addfinalizer = finalizers.append
        self.getfixturevalue = store.fetch

    def applymarker(self, marker: object) -> None:
        self.node.add_marker(marker)

    def __getattr__(self, name: str) -> Any:
        if name in ("path", "keywords", "session", "fixturenames"):
            return getattr(self.node, name)
        raise AttributeError(f"request has no attribute {name!r} inside a rank")

    def __repr__(self) -> str:
        return "<request>"


@dataclasses.dataclass
class _Built:
    scope: Scope | None  # for a fixture that outlives the test
    value: object = None
    finalizers: list[Callable[[], object]] = dataclasses.field(default_factory=list)


class FixtureStore:
    test: TestContext

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._built: dict[int, _Built] = {}

    def borrow(self, lent: plans.Lent) -> DriverObject:
        return DriverObject(self._runtime.link, lent.number)

    def resolve(
        self, arguments: dict[str, plans.Argument], values: list[Any], request: object
    ) -> dict[str, Any]:
        resolved = {}
        for name, argument in arguments.items():
            if isinstance(argument, plans.Built):
                resolved[name] = self._built[argument.key].value
            elif isinstance(argument, plans.Sent):
                resolved[name] = values[argument.position]
            elif isinstance(argument, plans.Lent):
                resolved[name] = self.borrow(argument)
            else:
                resolved[name] = self._runtime.world if argument.name == "world" else request
        return resolved

    def request_for_test(self) -> RankRequest:
        return RankRequest(self, self.test, self.test.finalizers)

    def build(self, recipe: plans.Recipe, values: list[Any]) -> None:
        if recipe.key in self._built:
            return
        built = self._built[recipe.key] = _Built(None if recipe.scope == "function" else Scope())
        request = RankRequest(self, self.test, built.finalizers, recipe)
        if recipe.param is not None:
            vars(request)["param"] = values[recipe.param.position]
        function = values[recipe.function.position]
        if recipe.is_method:
            function = types.MethodType(function, self.test.instance)
        with (
            contextlib.nullcontext()
            if built.scope is None
            else self._runtime.outliving_the_test(built.scope, recipe.seed)
        ):
            try:
                arguments = self.resolve(recipe.arguments, values, request)
                built.value = _call(recipe.name, function, arguments, built.finalizers)
            except pytest.skip.Exception as skip:
                skip._use_item_location = True
                raise

    def fetch(self, name: str) -> Any:
        """``request.getfixturevalue``."""
        if name not in self.test.known:
            delivery: plans.Delivery = self._runtime.link.ask("fixture", name)
            values = delivery.values.open()
            for recipe in delivery.recipes:
                self.build(recipe, values)
            self.test.known |= self.resolve(delivery.wanted, values, self.request_for_test())
        return self.test.known[name]

    def is_wide(self, key: int) -> bool:
        return key in self._built and self._built[key].scope is not None

    def tear_down(self, key: int) -> None:
        if (built := self._built.pop(key, None)) is not None:
            if built.scope is not None:
                scope = built.scope
                built.finalizers.insert(0, lambda: self._runtime.close_scope(scope))
            run_finalizers(built.finalizers)

    def tear_down_all(self) -> None:
        with contextlib.ExitStack() as stack:
            for key in self._built:
                stack.callback(self.tear_down, key)


def run_finalizers(finalizers: list[Callable[[], object]]) -> None:
    """Last first, and all of them whatever one raises."""
    with contextlib.ExitStack() as stack:
        for finalizer in finalizers:
            stack.callback(finalizer)
        finalizers.clear()


def _call(
    name: str, function: Callable[..., Any], arguments: dict[str, Any], finalizers: list[Any]
) -> object:
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        pytest.fail(f"the fixture {name!r} is async, and ranks run no event loop.", pytrace=False)
    if not inspect.isgeneratorfunction(function):
        return function(**arguments)
    generator: Iterator[object] = function(**arguments)
    finished = object()
    if (value := next(generator, finished)) is finished:
        raise ValueError(f"{name} did not yield a value")

    def resume() -> None:
        if next(generator, finished) is not finished:
            pytest.fail(f"the fixture {name!r} has more than one 'yield'.", pytrace=False)

    finalizers.append(resume)
    return value
