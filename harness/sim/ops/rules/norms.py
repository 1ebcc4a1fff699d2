"""Norms whose input, weights and running statistics differ in dtype.

The CPU takes float32 weights for a 16-bit input in every norm, and CUDA only in batch norm. There
CUDA also takes running statistics of any dtype, though its usual backward kernel does not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._util.callers import where
from harness.sim.ops.rules.dtypes import name_of

_WEIGHTS = {
    "native_layer_norm": slice(2, 4),
    "native_group_norm": slice(1, 3),
    "_fused_rms_norm": slice(2, 3),
}
_BATCH_NORMS = "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"


def _in_one_dtype(op: str, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    dtype = args[0].dtype
    for weight in args[_WEIGHTS[op]]:
        if weight is not None and weight.dtype != dtype and args[0].numel():
            raise RuntimeError(
                f"expected scalar type {name_of(dtype)} but found {name_of(weight.dtype)}. On CUDA "
                f"the weights of {op} must have its input's dtype: convert one of them, or use "
                f"autocast. Called at {where()}."
            )
    return compute(*args, **kwargs)


def _has_odd_statistics(batch: Tensor, weight: Tensor | None, running: object) -> bool:
    """Tell whether CUDA's own kernel, not cuDNN, gets running statistics of an odd dtype."""
    return (
        isinstance(running, Tensor)
        and weight is not None
        and running.dtype != weight.dtype
        and weight.dtype in (batch.dtype, torch.float32)
        and (batch.dtype is torch.bfloat16 or batch.dtype is weight.dtype is torch.float16)
    )


def _in_float32(tensors: tuple[Tensor | None, ...]) -> list[Any]:
    return [None if each is None else each.float() for each in tensors]


def _batch_norm(op: str, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _has_odd_statistics(args[0], args[1], args[3]):
        return compute(*args, **kwargs)
    wide = _in_float32(args[1:5])
    result = compute(args[0], *wide, *args[5:], **kwargs)
    for running, updated in zip(args[3:5], wide[2:], strict=True):
        running.copy_(updated)
    return result


def _batch_norm_backward(op: str, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    grad, batch, weight, running, _, _, _, is_training, _, wanted = args
    if not _has_odd_statistics(batch, weight, running):
        return compute(*args, **kwargs)
    is_channels_last = batch.movedim(1, -1).is_contiguous() and batch.ndim != 3
    if wanted[0] and (is_training or any(wanted[1:])) and not is_channels_last:
        raise RuntimeError(
            f"Expected running_mean to have type {name_of(weight.dtype)} but got "
            f"{name_of(running.dtype)}. On CUDA batch norm's backward needs its weights and "
            f"running statistics in one dtype. Called at {where()}."
        )
    for_batch, *others = compute(grad, batch, *_in_float32(args[2:7]), *args[7:], **kwargs)
    return for_batch, *(None if each is None else each.to(weight.dtype) for each in others)


RULES = {
    **dict.fromkeys(_WEIGHTS, _in_one_dtype),
    **dict.fromkeys(_BATCH_NORMS.split(), _batch_norm),
    "native_batch_norm_backward": _batch_norm_backward,
}
