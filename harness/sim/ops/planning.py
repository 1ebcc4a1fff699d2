"""Allocating an op's results before it runs, so that one too large for the device is refused.

Computing it first could end the process on a laptop. torch's meta kernels give the sizes. They are
slow the first time, so they are asked only if a result may be large.
"""

import functools
import itertools
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness._compat.autograd import unobserved
from harness._util import callers
from harness.sim.memory.storages import Backing, view_of
from harness.sim.memory.usage import by_device
from harness.sim.ops.call import Call
from harness.sim.ops.schemas import Op, leaves

_MANY_ELEMENTS = 2**22


class _Layout(NamedTuple):
    """All that a meta kernel needs of a tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


def may_be_large(call: Call) -> bool:
    """Guess generously at a result's size: as if all tensors were broadcast, and then repeated."""
    args, elements = call.args, 1.0
    if call.has_large_input:
        shapes = [each.shape[::-1] for arg in args for each in leaves(arg)]
        elements = math.prod(max(dim) for dim in itertools.zip_longest(*shapes, fillvalue=1))
    for at in call.op.size_arguments:
        for size in (
            args[at] if at < len(args) and isinstance(args[at], list) else args[at : at + 1]
        ):
            if isinstance(size, int | float):
                elements *= max(1, abs(size))
    return elements >= _MANY_ELEMENTS


def plan(call: Call) -> tuple[Tensor, ...]:
    """Return meta tensors for the new results. With none, the op computes before it allocates."""
    if call.index is None or call.op.depends_on_values or not call.op.makes_tensors:
        return ()
    kwargs = call.host_kwargs | ({"device": "meta"} if call.op.takes_device else {})
    try:
        arguments = _freeze([call.host_args, [*kwargs.items()]], keeps_floats=not call.touches)
    except RuntimeError:  # a sparse tensor has no strides
        return ()
    return _plan(call.op, arguments, torch.get_default_dtype())


def allocate(call: Call, results: tuple[Tensor, ...]) -> list[Backing]:
    if call.index is None or not results:
        return []
    usage, site = by_device[call.index], callers.user_site()
    backings = [Backing(usage, site, view_of(each)) for each in results]
    for backing, each in zip(backings, results, strict=True):
        backing.allocate(each.untyped_storage().nbytes(), call.op.short)
    return backings


def _freeze(value: Any, keeps_floats: bool) -> Any:
    """Make it a key for the cache. Only a factory's floats decide a size, as in ``arange``."""
    if isinstance(value, Tensor):
        return _Layout(value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return list, tuple([_freeze(each, keeps_floats) for each in value])
    if isinstance(value, torch.Generator):
        return type(None), None
    return type(value), 0.5 if isinstance(value, float) and not keeps_floats else value


def _thaw(frozen: Any, inputs: list[Tensor]) -> Any:
    if isinstance(frozen, _Layout):
        inputs.append(torch.empty_strided(*frozen[:2], dtype=frozen.dtype, device="meta"))
        return inputs[-1]
    kind, value = frozen
    return [_thaw(each, inputs) for each in value] if kind is list else value


@functools.lru_cache(maxsize=2**14)
def _plan(op: Op, arguments: Any, default_dtype: torch.dtype) -> tuple[Tensor, ...]:
    inputs: list[Tensor] = []
    try:
        with unobserved(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the op itself gives them
            args, kwargs = _thaw(arguments, inputs)
            results = tree_leaves(op.overload(*args, **dict(kwargs)))
    except Exception:  # it has no meta kernel, or the op itself will raise a better error
        return ()
    known = {each.untyped_storage() for each in inputs}
    dense = [each for each in results if isinstance(each, Tensor) and each.layout is torch.strided]
    new = {each.untyped_storage(): each for each in reversed(dense)}
    return tuple(each for key, each in reversed(new.items()) if key.nbytes() and key not in known)
