"""Strategies for tensors, and for their shapes, dtypes and memory layouts."""

import math
from collections.abc import Sequence

import torch
from hypothesis import control
from hypothesis import strategies as st
from hypothesis.vendor.pretty import IDKey

from harness.samples import numbers
from harness.samples.collective_call import Shape
from harness.samples.layouts import LAYOUTS, laid_out
from harness.samples.spaces import PORTABLE_DTYPES
from harness.strategies.arguments import as_strategy, check_bounds


def shapes(
    *, min_dims: int = 1, max_dims: int = 3, min_side: int = 0, max_side: int = 7
) -> st.SearchStrategy[Shape]:
    """Shapes, by default with empty ones and ones that have fewer rows than there are ranks."""
    check_bounds("dims", min_dims, max_dims)
    check_bounds("side", min_side, max_side)
    # Zero comes last: uniform sides would make most examples empty, and those show the least.
    sides = [*range(max(min_side, 1), max_side + 1)] * 3 + ([0] if min_side == 0 else [])
    return st.lists(st.sampled_from(sides), min_size=min_dims, max_size=max_dims).map(tuple)


def dtypes() -> st.SearchStrategy[torch.dtype]:
    """The dtypes that both gloo and NCCL take: floats, halves, integers, bool and complex."""
    return st.sampled_from(PORTABLE_DTYPES)


def layouts() -> st.SearchStrategy[str]:
    """The names of the memory layouts that ``laid_out`` makes."""
    return st.sampled_from(LAYOUTS)


def tensors(
    shape: Sequence[int] | st.SearchStrategy[Shape] | None = None,
    *,
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] = torch.float32,
    layout: str | st.SearchStrategy[str] = "contiguous",
    exact: bool = True,
    allow_nan: bool = False,
    allow_infinity: bool = False,
) -> st.SearchStrategy[torch.Tensor]:
    """Tensors of whole numbers that differ by element, so a misplaced one shows.

    Any 8 add up exactly, and the simplest counts 1, 2, 3, ... ``shape``, ``dtype`` and ``layout``
    are values or strategies. For a floating dtype, ``exact=False`` gives arbitrary values, and
    ``allow_nan`` and ``allow_infinity`` put those among them.
    """
    return _tensors(
        shapes() if shape is None else as_strategy("shape", shape, _is_shape, "a tuple of sizes"),
        as_strategy("dtype", dtype, lambda d: isinstance(d, torch.dtype), "a torch.dtype"),
        as_strategy("layout", layout, LAYOUTS.__contains__, f"one of {', '.join(LAYOUTS)}"),
        exact,
        allow_nan,
        allow_infinity,
    )


@st.composite
def _tensors(
    draw: st.DrawFn,
    shapes: st.SearchStrategy[Sequence[int]],
    dtypes: st.SearchStrategy[torch.dtype],
    layouts: st.SearchStrategy[str],
    exact: bool,
    allow_nan: bool,
    allow_infinity: bool,
) -> torch.Tensor:
    shape, dtype, layout = tuple(draw(shapes)), draw(dtypes), draw(layouts)
    seed = draw(st.integers(0, 4095))
    is_float = dtype.is_floating_point or dtype.is_complex
    make = numbers.arbitrary if is_float and not exact else numbers.addends
    values = make(math.prod(shape), dtype, seed)
    if is_float:
        wanted = (allowed and draw(st.booleans()) for allowed in (allow_nan, allow_infinity))
        values = numbers.with_specials(values, seed, 0, *wanted)
    tensor = laid_out(values.view(shape), layout)
    control.current_build_context().known_object_printers[IDKey(tensor)].append(
        lambda _, printer, cycle: printer.text(_as_code(values.view(shape), layout))
    )
    return tensor


def _as_code(tensor: torch.Tensor, layout: str) -> str:
    """torch's repr rounds, abbreviates and leaves out the strides."""
    dtype = "" if tensor.dtype is torch.float32 else f", dtype={tensor.dtype}"
    if not tensor.numel():
        return f"torch.empty({tuple(tensor.shape)}{dtype})"
    values = repr(tensor.tolist()).replace("nan", "torch.nan").replace("inf", "torch.inf")
    code = f"torch.tensor({values}{dtype})"
    return code if layout == "contiguous" else f"hs.laid_out({code}, {layout!r})"


def _is_shape(shape: object) -> bool:
    return isinstance(shape, Sequence) and all(type(n) is int and n >= 0 for n in shape)
