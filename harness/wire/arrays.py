"""Pickling NumPy's views. NumPy itself makes each a contiguous array with memory of its own."""

import ctypes
import sys
from typing import Any


def reduce_view(value: Any) -> object:
    """Keep a view's strides, and the memory that it shares with its base, as tensors do."""
    numpy = sys.modules.get("numpy")
    if numpy is None or type(value) is not numpy.ndarray or value.dtype.hasobject or not value.size:
        return NotImplemented
    owner = link = value
    while (link := getattr(link, "base", None)) is not None:
        if type(link) is numpy.ndarray:
            owner = link
    if owner is value and value.flags.forc:
        return NotImplemented
    if owner.flags.forc and not owner.dtype.hasobject:
        memory, start = owner, owner.ctypes.data
    else:  # such as a strided tensor's: only the bytes between its first and last element
        reach = [(size - 1) * step for size, step in zip(value.shape, value.strides, strict=True)]
        start = value.ctypes.data + sum(each for each in reach if each < 0)
        memory = bytearray(ctypes.string_at(start, sum(map(abs, reach)) + value.itemsize))
    layout = value.shape, value.dtype, value.ctypes.data - start, value.strides
    return _view, (memory, layout, value.flags.writeable)


def _view(memory: Any, layout: tuple[Any, ...], is_writeable: bool) -> object:
    import numpy

    shape, dtype, offset, strides = layout
    if isinstance(memory, numpy.ndarray):
        memory = memory.ravel("K").view(numpy.uint8)
    view = numpy.ndarray(shape, dtype, memory, offset, strides)
    view.flags.writeable &= is_writeable
    return view
