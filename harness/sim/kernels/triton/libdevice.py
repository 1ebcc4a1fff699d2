"""CUDA's math library, and the lines of PTX that kernels write for one of its functions."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from harness._compat.autograd import unobserved
from harness.sim.kernels.triton.formats import Array, to_integer, unsigned

Function = Callable[..., Array]


def _from_torch(function: Function) -> Function:
    def compute(values: Array) -> Array:
        with unobserved():
            return function(torch.from_numpy(np.array(values))).numpy()

    return compute


def _of_bits(count: Callable[[int, int], int]) -> Function:
    """Apply a function to each element as one of Python's unsigned integers, with its width."""
    return lambda x: np.vectorize(count, otypes=[np.uint64])(
        unsigned(x).astype(object), x.itemsize * 8
    )


def _round(x: Array) -> Array:
    return np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.copysign(0.5, x), np.rint(x))


def _gamma(x: Array) -> Array:
    sign = np.where(x < 0, np.where(x % 1 == 0, np.nan, (-1.0) ** np.floor(x)), np.copysign(1, x))
    return sign * np.exp(FUNCTIONS["lgamma"](x))


_IN_NUMPY = """
    abs cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isinf isnan ldexp log log10
    log1p log2 rint signbit sin sinh sqrt tan tanh trunc
"""
_IN_TORCH = {
    **{name: name for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{name: f"bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
    "lgamma": "gammaln",
    "normcdf": "ndtr",
    "normcdfinv": "ndtri",
}
FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("tan", "tan2", "tanh")},
    **{name: _from_torch(getattr(torch.special, ours)) for name, ours in _IN_TORCH.items()},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("div", "fdivide"), np.divide),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("round", "llround"), _round),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rcp": np.reciprocal,
    "llabs": np.abs,
    "scalbn": np.ldexp,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tgamma": _gamma,
    "brev": _of_bits(lambda x, width: int(f"{x:0{width}b}"[::-1], 2)),
    "clz": _of_bits(lambda x, width: width - x.bit_length()),
    "ffs": _of_bits(lambda x, width: (x & -x).bit_length()),
    "popc": _of_bits(lambda x, width: x.bit_count()),
    "cospi": lambda x: np.cos(math.pi * (x % 2)),
    "sinpi": lambda x: np.sin(math.pi * (x % 2)),
    "erfcinv": lambda x: FUNCTIONS["normcdfinv"](x / 2) / -math.sqrt(2),
    "exp10": lambda x: 10**x,
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "fma": lambda x, y, z: x * y + z,
    "ilogb": lambda x: np.where(np.isnan(x), -np.inf, FUNCTIONS["logb"](x)),
    "logb": lambda x: np.floor(np.log2(np.abs(x))),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": lambda x, y: x - y * np.rint(x / y),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
}
_ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "ru": np.ceil, "rd": np.floor}


def in_double(function: Function, result: np.dtype[Any], /, *operands: Array) -> Array:
    """Compute in float64 and round once."""
    found = function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands))
    is_truncated = result.kind == "i" and found.dtype.kind == "f"
    return to_integer(found, result) if is_truncated else found.astype(result)


def named(symbol: str, result: np.dtype[Any]) -> Function | None:
    """Find a function such as ``__nv_fast_expf`` or ``__nv_fdiv_rn``."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if "_as_" in name:
        return lambda x: x.view(result)
    if name.startswith("nextafter"):
        return np.nextafter
    if found := re.fullmatch(r"(?:float|double)2(u?)(?:int|ll)_(r.)", name):
        dtype = np.dtype(f"{found[1] or 'i'}{result.itemsize}")
        return lambda x: to_integer(_ROUNDINGS[found[2]](x), dtype).view(result)
    if re.fullmatch(r"(int|ll|double)2(float|double)_rn", name):
        return lambda x: x.astype(result)
    name = re.sub(r"^[fd]?(add|sub|mul|div|rcp|r?sqrt|fma)f?_rn$", r"\1", name)
    function = FUNCTIONS.get(name) or FUNCTIONS.get(re.sub("(f|d|ll)$", "", name))
    return function and functools.partial(in_double, function, result)


def for_assembly(text: str, result: np.dtype[Any]) -> Function | None:
    """Find a function for one instruction, such as ``tanh.approx.f32 $0, $1;``."""
    if text.startswith("griddepcontrol."):  # it lets kernels overlap, and here none do
        return lambda: result.type(0)
    pattern = r"(\w+)(?:\.(?:approx|full|rn|ftz))*\.f(?:32|64)\s+\$0, ?\$1(, ?\$2(, ?\$3)?)?;"
    found = re.fullmatch(pattern, text.strip())
    return named(found[1], result) if found and result.kind == "f" else None
