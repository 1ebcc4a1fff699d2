"""Products and convolutions of 16-bit floats: computed in float32 and rounded once, as on a GPU.

A CPU that has no instructions for these dtypes takes some 30 times as long in them. The float32
copies are the host's alone, and take none of the device's memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import op_named
from harness._util.regions import is_dense
from harness.sim.ops.schemas import map_tensors

_HALVES = (torch.float16, torch.bfloat16)
# Products with a vector are left out: the CPU sums those in float32 itself, and quickly.
_OPS = """
    mm mm.out bmm bmm.out addmm addmm_ addmm.out baddbmm baddbmm_ baddbmm.out addbmm addbmm_
    addbmm.out _addmm_activation convolution _convolution convolution_backward
"""


def _in_float32(compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (dtype := args[0].dtype) not in _HALVES:
        return compute(*args, **kwargs)
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if any(each.dtype is not dtype or each.layout is not torch.strided for each in tensors):
        return compute(*args, **kwargs)  # which raises, in the words of the true dtypes
    wide = map_tensors(Tensor.float, args)
    if (out := kwargs.get("out")) is not None:
        result = compute(*wide, **kwargs | {"out": out.float()})
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    if (result := compute(*wide, **kwargs)) is wide[0]:
        return args[0].copy_(result)
    return map_tensors(lambda each: each.to(dtype), result)


def _grouped_mm(compute: Callable[..., Any], left: Tensor, right: Tensor, /, *rest: Any) -> Any:
    """Widen only if all rows are aligned to 16 bytes, as the op wants and makes them."""
    steps = [step for step in (*left.stride(), *right.stride()) if step != 1]
    is_aligned = not any(step % 8 for step in (*steps, *right.shape[-1:]))
    is_plain = all(each in (None, left.dtype) for each in (right.dtype, *rest[1:]))
    if left.dtype in _HALVES and is_aligned and is_plain and is_dense(left) and is_dense(right):
        return compute(left.float(), right.float(), *rest[:1]).to(left.dtype)
    return compute(left, right, *rest)


def stand_ins() -> dict[str, Callable[..., Any]]:
    ways = {**dict.fromkeys(_OPS.split(), _in_float32), "_grouped_mm": _grouped_mm}
    return {op: functools.partial(way, op_named(f"aten::{op}")._op) for op, way in ways.items()}
