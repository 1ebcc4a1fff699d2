"""Pickling what lives in test modules and conftests, which only pytest knows how to import.

Both the driver and the ranks use this. Such a function or class travels as its file and its name;
a lambda or closure travels as code and takes the receiver's copy of the module as its globals.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import pytest
from _pytest import outcomes
from _pytest.nodes import Node

from harness.wire.sentinels import reduce_sentinel


class Source(NamedTuple):
    """A test module or conftest, as pytest found it."""

    path: str
    name: str
    conftests: "tuple[Source, ...]"  # outermost first


_modules: dict[str, dict[Source, ModuleType]] = {}  # by name, which conftests share
_importer: Callable[[Source], ModuleType] | None = None
_FUNCTION_STATE = (
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
    "__name__",
    "__qualname__",
    "__module__",
)


def register(source: Source, module: ModuleType) -> None:
    _modules.setdefault(source.name, {})[source] = module


def unregister(source: Source) -> None:
    _modules.get(source.name, {}).pop(source, None)


def import_with(importer: Callable[[Source], ModuleType]) -> None:
    global _importer
    _importer = importer


def module_of(source: Source | str) -> ModuleType:
    if isinstance(source, str):
        return importlib.import_module(source)
    if source not in _modules.get(source.name, {}):
        if _importer is None:  # in the ranks of a rank, say
            return importlib.import_module(source.name)
        register(source, _importer(source))
    return _modules[source.name][source]


def conftests_of(module: ModuleType) -> list[ModuleType]:
    source = _source_of(vars(module))
    return [module_of(conftest) for conftest in source.conftests] if source else []


def module_with(namespace: dict[str, Any]) -> ModuleType | None:
    """The module that has these globals. ``sys.modules`` holds only one of the conftests."""
    name = namespace.get("__name__", "")
    candidates = (*_modules.get(name, {}).values(), sys.modules.get(name))
    return next((each for each in candidates if each and vars(each) is namespace), None)


def closure_of(function: FunctionType) -> dict[int, object]:
    """What the function's cells hold, by their position."""
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            cells[index] = cell.cell_contents
    return cells


def _source_of(namespace: dict[str, Any]) -> Source | None:
    namesakes = _modules.get(namespace.get("__name__", ""), {})
    return next((source for source, each in namesakes.items() if vars(each) is namespace), None)


def reduce(value: Any) -> object:
    if isinstance(value, FunctionType | type):
        return _reduce_definition(value)
    if isinstance(value, ModuleType) and (source := _source_of(vars(value))):
        return module_of, (source,)
    if isinstance(value, pytest.Config | pytest.FixtureRequest | Node):
        # A copy would swallow whatever a rank reported through it.
        raise TypeError(f"it holds pytest's {type(value).__name__}, which stays in the driver")
    return reduce_sentinel(value, (each for named in _modules.values() for each in named.values()))


def _reduce_definition(value: Any) -> object:
    if value is outcomes.Skipped or value is outcomes.Failed:  # they claim to be builtins
        return getattr, (outcomes, value.__name__)
    name, qualified_name = value.__module__, value.__qualname__
    homes: list[tuple[Source | str, Any]] = list(_modules.get(name, {}).items())
    if not homes and name != "__main__" and isinstance(value, FunctionType):
        homes = [(name, sys.modules.get(name))]
    for home, module in homes:
        for depth, layer in enumerate(_layers(module, qualified_name)):
            if layer is value:
                plain = depth == 0 and isinstance(home, str)
                return NotImplemented if plain else (_look_up, (home, qualified_name, depth))
    if isinstance(value, FunctionType):
        module_name = value.__globals__.get("__name__", "")
        # Strategies are full of these closures, and cloudpickle spends milliseconds on each.
        if module_name.startswith(("hypothesis.", "harness.")):
            return _reduce_closure(value, module_name)
        if source := _source_of(value.__globals__):
            return _reduce_closure(value, source)
    return NotImplemented


def _layers(module: object, qualified_name: str) -> Iterator[object]:
    """What the name refers to, then what each decorator hid: a fixture's function, say."""
    layer = module
    for part in qualified_name.split("."):
        layer = getattr(layer, "__dict__", {}).get(part)
    for _ in range(20):
        if layer is None:
            return
        yield layer
        attributes = getattr(layer, "__dict__", {})
        if "__wrapped__" not in attributes and "hypothesis" in attributes:
            layer = getattr(attributes["hypothesis"], "inner_test", None)
        else:
            layer = attributes.get("__wrapped__", getattr(layer, "__func__", None))


def _look_up(home: Source | str, qualified_name: str, depth: int) -> object:
    layers = list(_layers(module_of(home), qualified_name))
    if depth >= len(layers):
        raise LookupError(f"importing {home} again does not define {qualified_name}")
    return layers[depth]


def _reduce_closure(function: FunctionType, source: Source | str) -> object:
    cells = closure_of(function)
    state = {name: getattr(function, name) for name in _FUNCTION_STATE}
    # In two steps, because a closure may hold the function itself.
    return _empty_function, (function.__code__, source), (cells, state), None, None, _fill_function


def _empty_function(code: CodeType, source: Source | str) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(module_of(source)), closure=cells)


def _fill_function(function: FunctionType, contents: tuple[dict[int, Any], dict[str, Any]]) -> None:
    cells, state = contents
    for index, value in cells.items():
        (function.__closure__ or ())[index].cell_contents = value
    for name, value in state.items():
        setattr(function, name, value)
