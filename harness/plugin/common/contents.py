"""The mutable parts of a value: to tell whether it has changed, or shares a part with another."""

import array
import collections
import contextlib
import ctypes
import enum
import functools
import io
import itertools
import numbers
import operator
import os
import pickle
import random
import sys
import zlib
from collections.abc import Container, Iterable, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import TYPE_CHECKING, Any

from harness.plugin.common import sources
from harness.plugin.common.reach import Origin, origin_of, own_attributes

if TYPE_CHECKING:
    from torch import Tensor

_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_BUFFERS = (bytearray, array.array, io.BytesIO, io.StringIO)
_CONSTANT = (
    *(NoneType, str, bytes, numbers.Number, range, enum.Enum, os.PathLike),
    *(type, ModuleType, CodeType),
)
_TOOLS = ("_pytest.", "pluggy.", "hypothesis.", "harness.", "logging")
_TORCH_CONSTANTS = ("dtype", "device", "layout", "memory_format")
# The bulk of a large value, which is read without the questions that other types need.
_PLAIN_CONTAINERS = frozenset({dict, list, tuple, set})
_PLAIN_CONSTANTS = frozenset({NoneType, bool, int, float, str, bytes})


@functools.lru_cache(4096)
def _is_constant(kind: type) -> bool:
    if kind.__module__ == "torch" and kind.__name__ in _TORCH_CONSTANTS:
        return True
    return issubclass(kind, _CONSTANT) or str(kind.__module__).startswith(_TOOLS)


def mutable_parts(
    *values: object, private: bool = True, stop_at: Container[int] = (), spares_models: bool = False
) -> Iterator[object]:
    """The values and all that they hold, each once, nearest first, less what cannot change.

    Without ``private`` it leaves out the private attributes of libraries' objects, their caches.
    It does not look inside the objects whose ids are in ``stop_at``.
    """
    pending = collections.deque(values)
    seen: dict[int, object] = {}  # holds the objects, so that no id is used twice
    while pending:
        value = pending.popleft()
        kind: type = type(value)
        if kind in _PLAIN_CONSTANTS or _is_constant(kind) or id(value) in seen:
            continue
        seen[id(value)] = value
        if spares_models and _is_model(kind):
            continue
        if id(value) not in stop_at:
            pending.extend(_children(value, private))
        if kind is FunctionType:
            is_mutable = bool(value.__closure__)  # type: ignore[attr-defined]
        else:
            is_mutable = kind not in (tuple, frozenset, MethodType, BuiltinFunctionType)
        if is_mutable:
            yield value


def is_mutable(value: object) -> bool:
    return next(mutable_parts(value), None) is not None


def _is_model(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(
        kind, (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
    )


class Snapshot:
    """What a value holds now. Comparing by identity runs none of the user's code."""

    def __init__(
        self, value: object, by_elements: bool = False, spares_models: bool = False
    ) -> None:
        """Record what the value holds.

        ``by_elements`` also reads tensors, since a collective writes without counting it.
        """
        self._value, self._by_elements, self._spares_models = value, by_elements, spares_models
        self._held, self._marks = self._take()

    def has_changed(self) -> bool:
        held, marks = self._take()
        return marks != self._marks or not all(map(operator.is_, held, self._held))

    def _take(self) -> tuple[list[object], list[object]]:
        held: list[object] = []
        marks: list[object] = []
        for part in mutable_parts(self._value, private=False, spares_models=self._spares_models):
            held += _children(part, private=False)
            marks += len(held), self._mark(part)
        return held, marks

    def _mark(self, value: Any) -> object:
        """What shows a change in a value whose elements are not Python objects."""
        kind = type(value)
        if kind in _PLAIN_CONTAINERS:
            return len(value)
        if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
            return _mark_of_tensor(value, self._by_elements)
        if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.ndarray):
            return zlib.crc32(numpy.ndarray.tobytes(value))
        if issubclass(kind, (dict, *_SEQUENCES)):
            return len(value)
        if issubclass(kind, _BUFFERS) or (self._by_elements and issubclass(kind, random.Random)):
            with contextlib.suppress(ValueError):  # it is closed
                return zlib.crc32(pickle.dumps(value))
        return None


def _mark_of_tensor(tensor: "Tensor", by_elements: bool) -> object:
    from harness._compat.autograd import unobserved, version_of

    with unobserved():
        version = None if tensor.is_inference() else version_of(tensor)
        gradient = tensor.grad if tensor.is_leaf else None
        return (version, _checksum(tensor), _checksum(gradient)) if by_elements else version


def _checksum(tensor: "Tensor | None") -> object:
    import torch

    if tensor is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return str(tensor.device)
    storage = tensor.untyped_storage()
    elements = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return tensor.shape, zlib.crc32(elements)


def _children(value: Any, private: bool) -> Iterable[object]:
    kind: type = type(value)
    if kind in _PLAIN_CONTAINERS:
        return [*value, *value.values()] if kind is dict else [*value]
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), *sources.closure_of(value).values()]
    if isinstance(value, MethodType | BuiltinFunctionType):
        return [value.__self__]
    items: Iterable[object] = ()
    if isinstance(value, functools.partial):
        items = value.func, value.args, value.keywords
    elif issubclass(kind, dict):
        items = itertools.chain.from_iterable(dict.items(value))
    elif base := next((base for base in _SEQUENCES if issubclass(kind, base)), None):
        items = base.__iter__(value)
    attributes = {
        name: member
        for name, member in own_attributes(value).items()
        if private or not isinstance(getattr(kind, str(name), None), functools.cached_property)
    }
    for name, slot in _slots(kind):
        attributes[name] = slot.__get__(value) if hasattr(value, name) else None
    is_models = str(kind.__module__).startswith("torch.nn.")  # its parameters are private
    if not (private or is_models or origin_of(kind.__module__) is Origin.PROJECT):
        attributes = {k: v for k, v in attributes.items() if not str(k).startswith("_")}
    return [*items, *attributes.values()]


@functools.lru_cache(4096)
def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    return [
        (name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    ]
