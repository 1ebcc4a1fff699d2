"""The IR's types as NumPy holds them.

Integers are signed, since in the IR it is the op that has a sign, and pointers are int64. A float
that NumPy lacks is a float32 which holds only that format's numbers.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

Array = Any  # or one of NumPy's scalars


class _Format(NamedTuple):
    fraction_bits: int
    least_exponent: int
    largest: float


_FORMATS = {
    "f32": _Format(23, -126, float(np.finfo(np.float32).max)),
    "f16": _Format(10, -14, 65504.0),
    "bf16": _Format(7, -126, float.fromhex("0x1.fep127")),
    "f8E4M3FN": _Format(3, -6, 448.0),
    "f8E5M2": _Format(2, -14, 57344.0),
}
_STORED = {"i1": "?", "bf16": "u2", "f8E4M3FN": "u1", "f8E5M2": "u1"}
NARROW = frozenset(_STORED) - {"i1"}


@functools.cache
def stored_as(element: str) -> np.dtype[Any]:
    """Return the dtype of its bits in memory."""
    kind, bits = element.lstrip("su")[0], element.lstrip("suif")
    return np.dtype(_STORED.get(element) or f"{kind}{int(bits) // 8}")


def held_as(element: str) -> np.dtype[Any]:
    return np.dtype(np.float32) if element in NARROW else stored_as(element)


def decode(bits: Array, element: str) -> Array:
    if element == "bf16":
        return (bits.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return _numbers_of(element)[bits] if element in NARROW else bits


def encode(values: Array, element: str) -> Array:
    if element == "bf16":
        return (values.view(np.uint32) >> np.uint32(16)).astype(np.uint16)
    if element in NARROW:  # NumPy sorts NaN last, as these formats do
        codes = np.searchsorted(_numbers_of(element)[:128], np.abs(values))
        return (np.where(np.isnan(values), 127, codes) | np.signbit(values) << 7).astype(np.uint8)
    return values


@functools.cache
def _numbers_of(element: str) -> Array:
    """List the numbers of an 8-bit format by their bits."""
    if element == "f8E5M2":
        return (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32)
    exponent, fraction = divmod(np.arange(128), 8)
    positive = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    positive[-1] = np.nan
    return np.concatenate([positive, -positive]).astype(np.float32)


def unpack_float4(pairs: Array, axis: int) -> Array:
    """Each byte holds two numbers that are neighbours along the axis, the first in its low half."""
    positive = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
    codes = np.stack([pairs & 15, pairs >> 4 & 15], axis)
    shape = [*pairs.shape]
    shape[axis] *= 2
    return np.concatenate([positive, -positive])[codes].reshape(shape)


def convert(values: Array, element: str, towards_zero: bool = False) -> Array:
    """Round numbers to a float format. As CUDA's conversions do, 8-bit ones saturate."""
    if element not in _FORMATS or not (towards_zero or element in NARROW):
        return values.astype(stored_as(element))
    if element == "bf16" and values.dtype == np.float32 and not towards_zero:  # the usual case
        bits = values.view(np.uint32)
        bits = bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))
        rounded = (bits & np.uint32(0xFFFF0000)).view(np.float32)
        return np.where(np.isnan(values), np.float32(np.nan), rounded)
    fraction_bits, least_exponent, largest = _FORMATS[element]
    wide = values.astype(np.float64)
    step = np.ldexp(1.0, np.maximum(np.frexp(wide)[1] - 1, least_exponent) - fraction_bits)
    rounded = (np.trunc if towards_zero else np.rint)(wide / step) * step
    if element.startswith("f8"):
        rounded = np.clip(rounded, -largest, largest)
    elif towards_zero:
        rounded = np.where(np.isinf(wide), wide, np.clip(rounded, -largest, largest))
    return rounded.astype(held_as(element))


def unsigned(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def to_integer(values: Array, dtype: np.dtype[Any]) -> Array:
    """Truncate floats as a GPU does: NaN gives 0, and what is out of range the nearest end."""
    limits, wide = np.iinfo(dtype), np.nan_to_num(values.astype(np.float64))
    inside = np.maximum(wide, limits.min).astype(dtype)
    return np.where(wide >= limits.max, dtype.type(limits.max), inside)


def scalar(number: Any, element: str) -> Array:
    """Convert one of Python's numbers. An integer wraps around."""
    if "f" in element:
        return convert(np.float64(number), element)[()]
    return np.uint64(int(number) % 2**64).astype(stored_as(element))
