"""Building and finalizing fixtures inside a rank, as the driver directs."""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytest

from harness.plugin.common import messages, plans
from harness.plugin.common.finalizers import Finalizer, run_finalizers
from harness.plugin.remote.standins import DriverObject
from harness.plugin.remote.watches import Watches
from harness.rank.runtime import Runtime
from harness.rank.scopes import Scope

Assignment = tuple[object, str, object]  # an owner, the name of an attribute, and its value
_ABSENT = object()


class NodeFinalizers:
    """The finalizers of one test in one rank, its fixtures' teardown among them, in pytest's order.

    They are kept in sections, one for each fixture, since the driver tears fixtures down one by
    one, in turn with its own.
    """

    def __init__(self) -> None:
        self._sections: list[tuple[int | None, list[Finalizer]]] = [(None, [])]

    def begin_section(self, key: int | None) -> None:
        """Start collecting the finalizers of the fixture with that key, or of the body."""
        self._sections.append((key, []))

    def add(self, finalizer: Finalizer) -> None:
        self._sections[-1][1].append(finalizer)

    def add_last(self, finalizer: Finalizer) -> None:
        self._sections[0][1].append(finalizer)

    def run_down_to(self, key: int | None) -> None:
        keys = [each for each, _ in self._sections]
        if key in keys[1:]:
            run_finalizers(*(stack for _, stack in reversed(self._sections[keys.index(key, 1) :])))

    def run_all(self) -> None:
        run_finalizers(*(stack for _, stack in reversed(self._sections)))


@dataclasses.dataclass
class TestContext:
    """What ``request`` knows about the running test."""

    __test__ = False

    config: DriverObject
    node: DriverObject
    module: types.ModuleType
    cls: type | None
    instance: object
    function: Callable[..., object]
    finalizers: NodeFinalizers
    watches: Watches
    known: dict[str, object] = dataclasses.field(default_factory=dict)  # sent values, by name
    attributes: list[Assignment] = dataclasses.field(default_factory=list)


class RankRequest:
    """The ``request`` fixture in a rank."""

    def __init__(
        self,
        store: "FixtureStore",
        test: TestContext,
        add_finalizer: Callable[[Finalizer], None],
        recipe: plans.Recipe | None = None,
        node: DriverObject | None = None,
    ) -> None:
        self.fixturename = recipe and recipe.name
        self.scope = recipe.scope if recipe else "function"
        self.config = test.config
        self.module = test.module
        self.cls = test.cls
        self.function = test.function
        self.instance = test.instance if self.scope == "function" else None
        self.node = test.node if node is None else node
        self.addfinalizer = add_finalizer
        self.getfixturevalue = store.fetch

    def applymarker(self, marker: object) -> None:
        self.node.add_marker(marker)

    def __getattr__(self, name: str) -> object:
        if name in ("path", "keywords", "session", "fixturenames"):
            return getattr(self.node, name)
        raise AttributeError(f"request has no attribute {name!r} inside a rank")

    def __repr__(self) -> str:
        return "<request>"


@dataclasses.dataclass
class _Built:
    scope: Scope | None  # for a fixture that outlives the test
    value: object = None
    finalizers: list[Finalizer] = dataclasses.field(default_factory=list)
    # For a wide one: what it gave its node to run, and the attributes that it was built with.
    node_finalizers: list[Finalizer] = dataclasses.field(default_factory=list)
    attributes: list[Assignment] = dataclasses.field(default_factory=list)


class FixtureStore:
    """The fixtures that one rank has built and not yet torn down."""

    test: TestContext

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._built: dict[int, _Built] = {}

    def proxy_for(self, proxied: plans.Proxied, **local: object) -> DriverObject:
        return DriverObject(self._runtime.link, proxied.number, **local)

    def resolve(
        self, arguments: dict[str, plans.Argument], values: list[Any], request: object
    ) -> dict[str, object]:
        resolved = {}
        for name, argument in arguments.items():
            if isinstance(argument, plans.Built):
                resolved[name] = self._built[argument.key].value
            elif isinstance(argument, plans.Sent):
                resolved[name] = values[argument.position]
            elif isinstance(argument, plans.Proxied):
                resolved[name] = self.proxy_for(argument)
            else:
                resolved[name] = self._runtime.world if argument.name == "world" else request
        return resolved

    def request_for_test(self) -> RankRequest:
        return RankRequest(self, self.test, self.test.finalizers.add)

    def build(self, recipe: plans.Recipe, values: list[Any]) -> None:
        if recipe.key in self._built:
            return
        built = self._built[recipe.key] = _Built(None if recipe.scope == "function" else Scope())
        test, node = self.test, None
        if built.scope is None:
            test.finalizers.begin_section(recipe.key)
        else:
            built.attributes = test.attributes
            node = self.proxy_for(recipe.node, addfinalizer=built.node_finalizers.append)
        request = RankRequest(self, test, built.finalizers.append, recipe, node)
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
            finally:
                if built.scope is None:
                    finish = functools.partial(run_finalizers, built.finalizers)
                    test.finalizers.add(finish)
                    test.finalizers.add_last(finish)  # for what is added after its teardown
                    test.finalizers.add_last(functools.partial(self._built.pop, recipe.key, None))

    def fetch(self, name: str) -> object:
        """``request.getfixturevalue``."""
        if name not in self.test.known:
            delivery = self._runtime.link.ask(messages.GetFixture(name))
            values = delivery.values.open()
            self.test.watches.add(delivery, values)
            for recipe in delivery.recipes:
                self.build(recipe, values)
            self.test.known |= self.resolve(delivery.wanted, values, self.request_for_test())
        return self.test.known[name]

    def is_wide(self, key: int) -> bool:
        return key in self._built and self._built[key].scope is not None

    def tear_down_wide(self, key: int) -> None:
        built = self._built.pop(key)
        assert built.scope is not None
        close_scope = functools.partial(self._runtime.close_scope, built.scope)
        with assigned(built.attributes):
            run_finalizers(built.finalizers, built.node_finalizers, [close_scope])


@contextlib.contextmanager
def assigned(attributes: Iterable[Assignment]) -> Iterator[None]:
    """Set them for the block only, since the next test on these ranks may not be sent them."""
    with contextlib.ExitStack() as undo:
        for owner, name, value in attributes:
            undo.callback(_restore, owner, name, vars(owner).get(name, _ABSENT))
            setattr(owner, name, value)
        yield


def _restore(owner: object, name: str, value: object) -> None:
    if value is not _ABSENT:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def _call(
    name: str,
    function: Callable[..., object],
    arguments: dict[str, object],
    finalizers: list[Finalizer],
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
