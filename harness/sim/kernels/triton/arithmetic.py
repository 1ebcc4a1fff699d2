"""The IR's ops that only compute: each as a function of its operands."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from harness.sim.kernels.triton import formats, libdevice
from harness.sim.kernels.triton.formats import Array, convert, held_as, stored_as, unsigned
from harness.sim.kernels.triton.ir import Op
from harness.sim.kernels.triton.libdevice import Function


def _without_sign(function: Function) -> Function:
    return lambda x, y: function(unsigned(x), unsigned(y)).view(x.dtype)


def _high_half(x: Array, y: Array) -> Array:
    wide = object if x.itemsize == 8 else np.uint64
    return np.asarray(x.astype(wide) * y.astype(wide) >> np.array(8 * x.itemsize, wide), x.dtype)


ELEMENTWISE: dict[str, Function] = {
    **dict.fromkeys(("addi", "addf"), operator.add),
    **dict.fromkeys(("subi", "subf"), operator.sub),
    **dict.fromkeys(("muli", "mulf"), operator.mul),
    **dict.fromkeys(("divf", "precise_divf"), operator.truediv),
    **dict.fromkeys(("remsi", "remf"), np.fmod),
    **dict.fromkeys(("absi", "absf"), np.abs),
    **dict.fromkeys(("maxsi", "maximumf"), np.maximum),
    **dict.fromkeys(("minsi", "minimumf"), np.minimum),
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "negf": operator.neg,
    "precise_sqrt": np.sqrt,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "divsi": lambda x, y: (x - np.fmod(x, y)) // y,  # towards zero
    "divui": _without_sign(operator.floordiv),
    "remui": _without_sign(operator.mod),
    "shrui": _without_sign(operator.rshift),
    "maxui": _without_sign(np.maximum),
    "minui": _without_sign(np.minimum),
    "mulhiui": _without_sign(_high_half),
    "fma": lambda *three: libdevice.in_double(libdevice.FUNCTIONS["fma"], three[0].dtype, *three),
}


def _constant(op: Op) -> Function:
    literal = op.find(r"^ (?:dense<)?([^> ]+)")
    shape, element = op.types[-1][:2] if op.types else ((), "i1")
    if literal.startswith("0x"):
        bits = formats.scalar(int(literal, 16), f"i{stored_as(element).itemsize * 8}")
        value = formats.decode(bits.view(stored_as(element)), element)
    elif "f" in element:
        value = formats.scalar(float(literal), element)
    else:
        value = formats.scalar(int({"true": "1", "false": "0"}.get(literal, literal)), element)
    constant = np.full(shape, value)[()]
    return lambda: constant


def _comparison(op: Op) -> Function:
    predicate = op.find(r"^ (\w+)")
    if predicate in ("ord", "uno"):
        return lambda x, y: (np.isnan(x) | np.isnan(y)) ^ (predicate == "ord")
    compare: Function = getattr(operator, predicate[-2:])
    if op.name == "arith.cmpi":
        if predicate[0] == "u":
            return lambda x, y: compare(unsigned(x), unsigned(y))
        return (lambda x, y: compare(y, x)) if op.types[0].element == "i1" else compare
    if predicate == "one":
        return lambda x, y: (x < y) | (x > y)
    if predicate[0] == "u":  # unordered
        return lambda x, y: compare(x, y) | np.isnan(x) | np.isnan(y)
    return compare


def _cast(op: Op) -> Function:
    source, target = op.types[0].element, op.types[-1].element
    kind, dtype = op.name.partition(".")[2], stored_as(target)
    if op.types[0].is_pointer or op.types[-1].is_pointer:
        return lambda x: x
    if kind == "bitcast":
        return lambda x: formats.decode(formats.encode(x, source).view(dtype), target)
    if kind in ("fptosi", "fptoui"):
        wanted = np.dtype(f"{kind[-2].replace('s', 'i')}{dtype.itemsize}")
        return lambda x: formats.to_integer(x, wanted).astype(dtype)
    if target == "i1":
        return lambda x: (x & 1).astype(bool)
    if kind in ("extui", "uitofp"):
        return lambda x: convert(unsigned(x), target)
    if source == "i1":  # whose one bit is its sign
        return lambda x: convert(-x.astype(np.int8), target)
    return functools.partial(convert, element=target, towards_zero="rounding = rtz" in op.text)


def _dot(op: Op) -> Function:
    element = op.types[-1].element
    wide = np.float32 if element in ("f16", "bf16", "f32") else np.float64

    def multiply(a: Array, b: Array, total: Array) -> Array:
        product = a.astype(wide, copy=False) @ b.astype(wide, copy=False) + total
        return convert(product if "f" in element else product.astype(np.int64), element)

    return multiply


def _scaled_dot(op: Op) -> Function:
    """Multiply in the microscaling formats, where each group along K has a scale of its own."""
    is_scaled = [" scale " in each for each in op.text.split(",")[:2]]

    def expand(side: str, x: Array, scales: Array) -> Array:
        """Take and return an operand that has K last."""
        if op.find(rf"{side} = (\w+)") == "e2m1":
            x = formats.unpack_float4(x, axis=-2 if f"{side}_k_pack = false" in op.text else -1)
        if scales is None:
            return x.astype(np.float32)
        if scales.dtype.kind == "i":  # exponents
            scales = np.where(scales == -1, np.nan, np.exp2(unsigned(scales) - 127.0))
        return (x * scales.repeat(x.shape[-1] // scales.shape[-1], -1)).astype(np.float32)

    def multiply(*operands: Array) -> Array:
        given = iter(operands)
        left = expand("lhs", next(given), next(given) if is_scaled[0] else None)
        right = expand("rhs", next(given).swapaxes(-1, -2), next(given) if is_scaled[1] else None)
        return left @ right.swapaxes(-1, -2) + next(given)

    return multiply


def _histogram(op: Op) -> Function:
    (bins,) = op.types[-1].shape

    def count(x: Array, mask: Array = True) -> Array:
        return np.bincount(x[mask & (x >= 0) & (x < bins)], minlength=bins).astype(np.int32)

    return count


def _clamp(op: Op) -> Function:
    most, least = (np.maximum, np.minimum) if "Nan = all" in op.text else (np.fmax, np.fmin)
    return lambda x, low, high: least(most(x, low), high)


def _add_to_pointer(op: Op) -> Function:
    size = np.int64(stored_as(op.types[0].element).itemsize)
    return lambda pointer, count: pointer + np.multiply(count, size, dtype=np.int64)


def _with(function: Function, **options: object) -> Function:
    return functools.partial(function, **options)


_CASTS = """
    bitcast extf truncf fp_to_fp extsi extui trunci sitofp uitofp fptosi fptoui
    int_to_ptr ptr_to_int
"""
_BUILDERS: dict[str, Callable[[Op], Function | None]] = {
    **dict.fromkeys(_CASTS.split(), _cast),
    **dict.fromkeys(("cmpi", "cmpf"), _comparison),
    **dict.fromkeys(("barrier", "local_barrier", "intr.assume"), lambda op: lambda *_: None),
    "constant": _constant,
    "dot": _dot,
    "histogram": _histogram,
    "clampf": _clamp,
    "dot_scaled": _scaled_dot,
    "addptr": _add_to_pointer,
    "poison": lambda op: _with(np.zeros, shape=op.types[0].shape, dtype=_held(op)),
    "make_range": lambda op: functools.partial(
        np.arange, op.number("start"), op.number("end"), dtype=np.int32
    ),
    "select": lambda op: (
        lambda test, x, y: np.where(test, x, y) if test.ndim else (y, x)[int(test)]
    ),
    "splat": lambda op: functools.partial(np.full, op.types[-1].shape),
    "unsplat": lambda op: lambda x: x.flat[0],
    "broadcast": lambda op: _with(np.broadcast_to, shape=op.types[-1].shape),
    "reshape": lambda op: operator.methodcaller("reshape", op.types[-1].shape),
    "expand_dims": lambda op: operator.methodcaller("reshape", op.types[-1].shape),
    "trans": lambda op: _with(np.transpose, axes=[*map(int, op.find("i32: (.*?)>").split(","))]),
    "cat": lambda op: lambda *two: np.concatenate(two),
    "join": lambda op: lambda *two: np.stack(two, -1),
    "split": lambda op: lambda x: (x[..., 0], x[..., 1]),
    "gather": lambda op: _with(np.take_along_axis, axis=op.number("axis")),
    "extern_elementwise": lambda op: libdevice.named(op.find('symbol = "(.*?)"'), _held(op)),
    "elementwise_inline_asm": lambda op: libdevice.for_assembly(op.string, _held(op)),
}


def _held(op: Op) -> np.dtype[np.generic]:
    return np.dtype(np.int64) if op.types[-1].is_pointer else held_as(op.types[-1].element)


def function_for(op: Op) -> Function | None:
    dialect, _, name = op.name.partition(".")
    if name in _BUILDERS:
        return _BUILDERS[name](op)
    function = ELEMENTWISE.get(name) or (
        libdevice.FUNCTIONS.get(name) if dialect == "math" else None
    )
    if function is None:
        return None
    if (element := op.types[-1].element) in formats.NARROW:
        return lambda *operands: convert(function(*operands), element)
    if element == "i1" and name in ("addi", "subi"):
        return operator.xor
    return function
