"""A NumPy array over pinned memory, which tells the model when the host reads it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from harness._util.patching import wrap
from harness.sim.machine import machine
from harness.sim.memory import pinning
from harness.sim.ops.host_ops import is_watched
from harness.sim.races import findings, host_copies, pinned

_READING_METHODS = """
    __bool__ __complex__ __deepcopy__ __float__ __index__ __int__ __reduce__ __reduce_ex__ __repr__
    __str__ argmax argmin argsort astype copy dot flatten item nonzero ravel reshape take tobytes
    tofile tolist
"""
_READS_NO_VALUES = """
    shape ndim size empty_like zeros_like ones_like full_like may_share_memory shares_memory
    result_type iscomplexobj isrealobj
"""


class _Array(np.ndarray):
    """What NumPy computes from it is a plain array. Its views are watched too."""

    tensor: Tensor | None = None

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, _Array) and np.may_share_memory(_plain(self), _plain(source)):
            self.tensor = source.tensor

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if all(isinstance(part, int | np.integer) for part in parts) and len(parts) == self.ndim:
            _read("indexing", super().__getitem__((*parts, ...)))  # the view of that one element
            return _plain(self)[key]
        return _call("indexing", np.ndarray.__getitem__, self, key)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _call(ufunc.__name__, getattr(ufunc, method), *args, reads=True, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(function.__name__, function, *args, **kwargs)


def _over(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    watched = array.view(_Array)
    watched.tensor = tensor
    return watched


def _plain(array: np.ndarray) -> np.ndarray:
    return np.ndarray.view(array, np.ndarray)


def _call(
    name: str, function: Callable[..., Any], /, *args: Any, reads: bool = False, **kwargs: Any
) -> Any:
    """Run it on plain arrays. It has read them, unless it has only made views."""
    watched = [each for each in tree_leaves((args, kwargs)) if isinstance(each, _Array)]
    args, kwargs = tree_map_only(_Array, _plain, (args, kwargs))
    result = function(*args, **kwargs)
    arrays = [each for each in tree_leaves(result) if isinstance(each, np.ndarray)]
    for source in watched:
        is_view = any(np.may_share_memory(each, _plain(source)) for each in arrays)
        if is_view and not reads and source.tensor is not None:
            return tree_map_only(np.ndarray, functools.partial(_over, tensor=source.tensor), result)
        if name not in _READS_NO_VALUES.split() and all(each.size for each in arrays):
            _read(name, source)
    return result


def _read(name: str, array: Any) -> None:
    if array.tensor is not None and array.size:
        plain, start = _plain(array), array.tensor.untyped_storage().data_ptr()
        steps = zip(plain.shape, plain.strides, strict=True)
        first = plain.ctypes.data - start + sum((n - 1) * step for n, step in steps if step < 0)
        part = (*plain.shape, plain.itemsize), (*map(abs, plain.strides), 1), first, np.dtype("u1")
        pinned.access(f"NumPy's {name}", array.tensor, False, part)


def _reading(name: str) -> Callable[..., Any]:
    def method(array: _Array, /, *args: Any, **kwargs: Any) -> Any:
        return _call(name.strip("_"), getattr(np.ndarray, name), array, *args, **kwargs)

    return method


for _name in _READING_METHODS.split():
    setattr(_Array, _name, _reading(_name))
# Libraries know an array by these, as torch's default_collate does.
_Array.__name__, _Array.__module__ = "ndarray", "numpy"


def _give_array(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    array = original(tensor, *args, **kwargs)
    if not (findings.is_on and is_watched(tensor) and hasattr(tensor.untyped_storage(), "block")):
        return array
    if not (buffer := pinning.block_of(tensor).history).has_array:
        buffer.has_array = True
        for view, launch in buffer.unfinished_reads():
            host_copies.note_upload(tensor, view, launch)
    if machine.host is None:
        host_copies.before_use(tensor)
        return array
    return _over(array, tensor)


def install() -> None:
    wrap(Tensor, "numpy", traceable=True)(_give_array)
