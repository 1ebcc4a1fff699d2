"""Opening one object, and following that to everything that it holds."""

import collections
import dataclasses
import enum
import functools
import logging
import numbers
import types
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Set, ValuesView
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from harness._compat.modules import packed_weights
from harness.checks.walk import attributes

# Keys and set members whose repr or == says all there is to say about them.
_NUMBERS = (int, float, numbers.Number, np.generic)  # the first two only for speed
_LITERALS = (str, bytes, *_NUMBERS, enum.Enum, torch.dtype, torch.device, type)
OPAQUE = (
    *_LITERALS,
    types.NoneType,
    bytearray,
    memoryview,
    range,
    collections.UserString,
    types.ModuleType,
    types.FunctionType,
    logging.Logger,
)


class Role(enum.Enum):
    """What a part is to the object that holds it."""

    ITEM = enum.auto()  # of a sequence
    ENTRY = enum.auto()  # a mapping's value or a dataclass's field
    KEY = enum.auto()
    MEMBER = enum.auto()  # of a set
    ATTRIBUTE = enum.auto()  # of an object that is no container, or beside a container's contents
    AUXILIARY = enum.auto()  # held, but no part of the value: a gradient, a class's attribute


class Part(NamedTuple):
    """A value that an object holds directly: an item, an entry or an attribute."""

    step: str  # what it adds to the path, such as ``.weight`` or ``[0]``
    value: Any
    role: Role
    key: Any = None  # its index, key or attribute name


def parts_of(value: object) -> list[Part]:
    """All that ``value`` holds directly. Iterators are left unspent."""
    if isinstance(value, OPAQUE):
        return []
    if isinstance(value, Tensor):
        return named(attributes.of_tensor(value), Role.AUXILIARY)
    if isinstance(value, nn.Module):
        return [
            Part(f"[{name}]" if name.isdigit() else f".{name}", each, Role.AUXILIARY, name)
            for name, each in attributes.of_module(value).items()
        ]
    contents = contents_of(value)
    if attributes.is_internal(value) and not dataclasses.is_dataclass(value):
        return contents or []
    fields = {part.step for part in contents or ()}
    return [
        *(contents or ()),
        *(p for p in named(attributes.of_instance(value), Role.ATTRIBUTE) if p.step not in fields),
        *named(attributes.of_class(value), Role.AUXILIARY),
    ]


def contents_of(value: Any) -> list[Part] | None:
    """Return a container's items or entries, or None for an object that is no container."""
    if isinstance(value, Mapping | ItemsView):
        parts = []
        items = value if isinstance(value, ItemsView) else value.items()
        for index, (key, entry) in enumerate(items):
            step = f"[{index}]" if is_keyed_by_identity(key) else f"[{_plain_key(key)!r}]"
            parts += [Part(step, entry, Role.ENTRY, key), Part(f".keys()[{index}]", key, Role.KEY)]
        return parts
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        pairs = zip(value._fields, value, strict=True)
        return [Part(f".{name}", each, Role.ITEM, i) for i, (name, each) in enumerate(pairs)]
    if isinstance(value, Set):
        return numbered(value, Role.MEMBER)
    if isinstance(value, list | tuple | collections.deque | collections.UserList | ValuesView):
        return numbered(value, Role.ITEM)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return named({name: getattr(value, name) for name in names}, Role.ENTRY) or None
    if isinstance(value, types.SimpleNamespace):
        return named(vars(value), Role.ENTRY)
    if isinstance(value, np.ndarray) and not is_numeric_array(value):
        return named({"shape": value.shape, "flat": value.ravel().tolist()}, Role.ENTRY)
    if isinstance(value, functools.partial):
        return named({n: getattr(value, n) for n in ("func", "args", "keywords")}, Role.ENTRY)
    if (state := packed_weights(value)) is not None:
        return numbered(state, Role.ITEM)
    return None


def named(values: Mapping[str, object], role: Role) -> list[Part]:
    return [Part(f".{name}", value, role, name) for name, value in values.items()]


def numbered(values: Iterable[object], role: Role) -> list[Part]:
    return [Part(f"[{index}]", value, role, index) for index, value in enumerate(values)]


def is_literal(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return value is None or isinstance(value, _LITERALS)


def is_keyed_by_identity(key: object) -> bool:
    """Whether the repr of ``key`` is no name for it, since it may be cut or hold an address."""
    if isinstance(key, tuple | frozenset):
        return any(map(is_keyed_by_identity, key))
    if isinstance(key, OPAQUE):
        return False
    return isinstance(key, Tensor) or not attributes.has_equality(key) or holds_tensors(key)


def _plain_key(key: object) -> object:
    if type(key) is tuple:
        return tuple(map(_plain_key, key))
    return key.item() if isinstance(key, np.integer | np.floating | np.bool_ | np.str_) else key


def is_numeric_array(value: object) -> bool:
    """Whether it is a NumPy array that a tensor can stand for."""
    if not isinstance(value, np.ndarray) or isinstance(value, np.ma.MaskedArray):
        return False
    return value.dtype.isnative and value.dtype.kind in "biufc" and value.dtype.char not in "gG"


class Reached(NamedTuple):
    """A part at any depth, with the chain of objects that hold it."""

    path: str
    part: Part
    holder: "Reached | None"


def reached(root: object, *, closed: tuple[type, ...] = ()) -> Iterator[Reached]:
    """Yield each object that can be reached, once, under its shortest path.

    Cycles and any depth are fine. Instances of ``closed`` are reached but not opened.
    """
    pending = collections.deque([Reached("", Part("", root, Role.ITEM), None)])
    seen: dict[int, object] = {}  # holds the objects, so that no id is used twice
    while pending:
        each = pending.popleft()
        if id(value := each.part.value) not in seen:
            seen[id(value)] = value
            yield each
            if not isinstance(value, closed):
                pending.extend(Reached(each.path + p.step, p, each) for p in parts_of(value))


def holds_tensors(root: object) -> bool:
    return any(isinstance(each.part.value, Tensor | np.ndarray) for each in reached(root))


def tensor_ids(root: object) -> set[int]:
    found = reached(root, closed=(Tensor, nn.Module))
    return {id(each.part.value) for each in found if isinstance(each.part.value, Tensor)}
