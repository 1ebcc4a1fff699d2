"""Which bytes of a storage an op touches, and whether two ops touch the same."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

View = tuple[Sequence[int], Sequence[int], Any, Any]
"""Sizes, strides and offset, in elements, and a dtype: anything that has an ``itemsize``."""
_SOME_ADDRESS = 4096  # for when NumPy is only asked about addresses, and reads none of them


class Picked:
    """The elements of a view that an op chooses by index, as in ``cache[slots] = values``."""

    def __init__(self, view: View, pick: Callable[[Any], Any]) -> None:
        """``pick`` takes an array of the view's shape, and returns the chosen elements of it."""
        self.view = view
        self._pick = pick

    @functools.cached_property
    def starts(self) -> Any:
        """The first byte of each element. Only a possible race pays for this."""
        return np.unique(self._pick(_starts(self.view)))


class Atomic(Picked):
    """Elements that a kernel changes only by atomics. Two such changes need no order."""


Region = View | Picked


def bytes_up_to(end: int) -> View:
    return (end,), (1,), 0, np.dtype(np.uint8)


def view_of(region: Region) -> View:
    return region.view if isinstance(region, Picked) else region


def starts_of(region: Region) -> Any:
    """The first byte of each element."""
    return region.starts if isinstance(region, Picked) else _starts(region).ravel()


def overlap(first: Region, second: Region) -> bool:
    if not _views_overlap(view_of(first), view_of(second)):
        return False
    if not (isinstance(first, Picked) or isinstance(second, Picked)):
        return True
    ours, theirs = starts_of(first), np.unique(starts_of(second))
    after = np.searchsorted(theirs, ours - view_of(second)[3].itemsize, side="right")
    up_to = np.searchsorted(theirs, ours + view_of(first)[3].itemsize, side="left")
    return bool((after < up_to).any())


def _views_overlap(first: View, second: View) -> bool:
    (start, end), (other_start, other_end) = span(first), span(second)
    if max(start, other_start) >= min(end, other_end):
        return False
    return first == second or _share_a_byte(first, second)


@functools.lru_cache(maxsize=2**14)
def span(view: View) -> tuple[int, int]:
    sizes, strides, offset, dtype = view
    if 0 in sizes:
        return 0, 0
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return offset * dtype.itemsize, (last + 1) * dtype.itemsize


@functools.lru_cache(maxsize=2**10)
def _share_a_byte(first: View, second: View) -> bool:
    return bool(np.shares_memory(as_array(first), as_array(second)))


def fits(view: View, nbytes: int) -> bool:
    return span(view)[1] <= nbytes


def as_array(view: View, address: int = _SOME_ADDRESS) -> Any:
    sizes, strides, offset, dtype = view
    interface = {
        "version": 3,
        "typestr": f"|V{dtype.itemsize}",
        "data": (address + offset * dtype.itemsize, False),
        "shape": tuple(sizes),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _starts(view: View) -> Any:
    sizes, strides, offset, dtype = view
    elements = np.asarray(offset)
    for size, stride in zip(sizes, strides, strict=True):
        elements = elements[..., None] + np.arange(size) * stride
    return np.asarray(elements * dtype.itemsize)


def is_dense(tensor: Any) -> bool:
    """Whether some order of its dimensions makes it contiguous."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return bool(tensor.is_contiguous() or tensor.permute(order).is_contiguous())
