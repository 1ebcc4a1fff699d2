"""The globals, closures and attributes that some functions can read, and which of those change."""

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness._compat import settings

_ABSENT = object()
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
# Their functions are not followed. torch's settings are read as a whole.
_TOOLS = sys.stdlib_module_names | {"torch", "numpy", "harness", "_pytest", "pytest", "hypothesis"}
_MOST_PLACES = 20_000  # nearest first. Beyond them lie data sets and the depths of libraries.
_MOST_ELEMENTS = 4096  # of a tensor that could be a setting


class _Place(NamedTuple):
    """Somewhere that holds a value."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object]


class SharedState:
    """Finds what a call changes of all that ``functions`` read.

    Make it before, and seal it after.
    """

    def __init__(self, functions: Iterable[object]) -> None:
        places = [*map(_setting, settings.read()), *_places_of(functions)]
        self._before = [(place, place.get()) for place in places]

    def seal(self) -> None:
        self._before = [(at, old) for at, old in self._before if not _is_same(at.get(), old)]

    @property
    def changed(self) -> list[str]:
        return [*dict.fromkeys(place.name for place, _ in self._before)]

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for place, old in self._before:
                undo.callback(place.set, place.get())
                place.set(old)
            yield


def _is_same(new: object, old: object) -> bool:
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return _is_small(new) and _is_small(old) and new.equal(old)
    if isinstance(new, list | tuple) and isinstance(old, list | tuple):
        return len(new) == len(old) and all(map(_is_same, new, old))
    if isinstance(new, dict) and isinstance(old, dict):
        return _is_same([*new.items()], [*old.items()])
    is_enum = hasattr(type(new), "__members__")  # pybind's are made anew at each read
    return (is_enum or isinstance(new, (*_PLAIN, set, torch.device))) and new == old


def _places_of(functions: Iterable[object]) -> Iterator[_Place]:
    pending = collections.deque((each, "", frozenset[str]()) for each in functions)
    seen: dict[tuple[int, frozenset[str]], object] = {}  # holds them, so no id is used twice
    while pending and len(seen) < _MOST_PLACES:
        value, name, mentioned = pending.popleft()
        if type(value) is FunctionType:
            mentioned = _names_in(value.__code__)
        if type(value) in _PLAIN or (id(value), mentioned) in seen:
            continue
        seen[id(value), mentioned] = value
        yield from _contents(value, name)
        for place in _attributes(value, name, mentioned):
            yield place
            pending.append((place.get(), place.name, mentioned))
        pending += ((each, name, own or mentioned) for each, own in _parts(value))


def _contents(value: Any, name: str) -> Iterator[_Place]:
    """Yield the parts of a value that can change in place."""
    kind = type(value)
    if value is os.environ or issubclass(kind, dict | set):
        yield _Place(name, value.copy, lambda old: (value.clear(), value.update(old)))
    elif issubclass(kind, list):
        yield _Place(name, value.copy, functools.partial(value.__setitem__, slice(None)))
    elif _is_small(value):
        yield _Place(name, value.data.clone, value.data.copy_)


def _attributes(value: Any, name: str, mentioned: frozenset[str]) -> Iterator[_Place]:
    if type(value) is FunctionType:
        if not _is_tools(value):
            yield from (_entry(value.__globals__, key, key) for key in sorted(mentioned))
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield _cell(cell, key)
    elif issubclass(type(value), type):
        for base in (each for each in value.__mro__ if not _is_tools(each)):
            keys = sorted(mentioned | {"__call__", "forward"})
            yield from (_member(base, key) for key in keys if key in vars(base))
    elif own := _own_attributes(value):
        is_module = issubclass(type(value), ModuleType)
        if is_module or not type(value).__module__.startswith(("harness.", "_pytest.")):
            yield from (_entry(own, key, f"{name}.{key}".lstrip(".")) for key in sorted(mentioned))


def _parts(value: Any) -> Iterator[tuple[object, frozenset[str]]]:
    """Yield what else a value leads to, each with the names to look for there, if those are new."""
    kind, parts = type(value), []
    if kind is MethodType:
        parts = [value.__func__]
        if type(value.__func__) is FunctionType:
            yield value.__self__, _names_in(value.__func__.__code__)
    elif kind is FunctionType:
        parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    elif kind is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
        if type(value.func) is FunctionType:
            yield from ((each, _names_in(value.func.__code__)) for each in parts[1:])
    elif kind in (staticmethod, classmethod, property):
        parts = [value.fget if kind is property else value.__func__]
    elif issubclass(kind, dict | list | tuple):
        parts = [*(value.values() if issubclass(kind, dict) else value)][:_MOST_PLACES]
    elif not (issubclass(kind, type) or _is_tools(kind)):  # its methods may read any attribute
        parts = [kind]
        yield value, frozenset(key for key in _own_attributes(value) if isinstance(key, str))
    yield from ((each, frozenset()) for each in parts)


def _setting(name: str) -> _Place:
    return _Place(name, lambda: settings.read([name])[name], lambda v: settings.restore({name: v}))


def _entry(namespace: dict[str, object], key: str, name: str) -> _Place:
    def put(value: object) -> None:
        namespace[key] = value
        if value is _ABSENT:
            del namespace[key]

    return _Place(name, lambda: namespace.get(key, _ABSENT), put)


def _member(owner: type, key: str) -> _Place:
    put = functools.partial(setattr, owner, key)
    return _Place(f"{owner.__name__}.{key}", lambda: vars(owner).get(key), put)


def _cell(cell: CellType, name: str) -> _Place:
    def get() -> object:
        with contextlib.suppress(ValueError):  # not assigned yet
            return cell.cell_contents
        return _ABSENT

    return _Place(name, get, functools.partial(setattr, cell, "cell_contents"))


def _own_attributes(value: object) -> Any:
    """``vars(value)``, without waking a proxy."""
    try:
        own: Mapping[str, object] = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return own


def _is_small(value: Any) -> bool:
    is_plain = type(value) is Tensor and value.layout is torch.strided and not value.is_meta
    return is_plain and not value.is_nested and value.numel() <= _MOST_ELEMENTS


def _is_tools(definition: FunctionType | type) -> bool:
    return str(definition.__module__).partition(".")[0] in _TOOLS


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """The names in code and its nested functions, and strings that ``getattr`` may take."""
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    strings = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset(code.co_names).union(strings, *nested)
