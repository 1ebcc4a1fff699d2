"""The memory-efficient attention ops, on host views.

The ``_scaled_dot_product`` ops put heads before length, and the others put length first. In memory
length always comes first. The log-sum-exp is padded with infinity to a multiple of 32 queries.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._util.callers import where
from harness.sim.kernels.attention import compute, packed
from harness.sim.kernels.attention.compute import Options, laid_out_like
from harness.sim.machine import CPU, limits
from harness.sim.ops.call import OnHost

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_FROM_BOTTOM_RIGHT = 2  # a custom_mask_type. 0 is no mask, and 1 is causal from the top left.


def _check(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> None:
    if query.dtype not in DTYPES or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("query, key and value must all be float16, bfloat16 or float32")
    if query.stride(-1) != 1 or key.stride(-1) != 1 or value.stride(-1) != 1:
        raise RuntimeError("the last dimension of query, key and value must be contiguous")
    if name := compute.misaligned(query, key, value):
        raise RuntimeError(
            f"{name} is not correctly aligned: CUDA's efficient attention needs each row to start "
            f"at a multiple of 16 bytes. Pass a clone of it. Called at {where()}."
        )
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")


def _options(
    scale: float | None, dropout: float, seed: int, mask_type: int, window: int | None = None
) -> Options:
    before = window - 1 if window else None
    after = 0 if mask_type else None
    return Options(scale, dropout, seed, before, after, mask_type == _FROM_BOTTOM_RIGHT)


def _padded(lse: Tensor, queries: int, is_wanted: bool) -> Tensor:
    width = -(-queries // 32) * 32 if is_wanted else 0
    return torch.constant_pad_nd(lse, (0, width - lse.shape[-1]), torch.inf).contiguous()


def _state(seed: int) -> tuple[OnHost, ...]:
    made = (torch.scalar_tensor(each, dtype=torch.int64, device=CPU) for each in (seed, 0))
    return tuple(map(OnHost, made))


def _length_first(values: Tensor, dtype: torch.dtype) -> Tensor:
    """``values``, which has heads before length, with the two the other way round in memory."""
    _, heads, length, features = values.shape
    strides = (length * heads * features, features, heads * features, 1)
    if values.dtype is dtype and values.stride() == strides:
        return values
    return values.new_empty_strided(values.shape, strides, dtype=dtype).copy_(values)


def _bias_gradient(values: Tensor, bias: Tensor) -> Tensor:
    keys = bias.shape[-1]
    return bias.new_zeros(*bias.shape[:-1], -(-keys // 16) * 16)[..., :keys].copy_(values)


def _unpadded(lse: Tensor, queries: int) -> Tensor:
    if lse.shape[-1] < queries:
        raise RuntimeError("attention's backward needs a forward with compute_log_sumexp=True")
    return lse[..., :queries]


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wants_lse: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    _check(query, key, value, bias)
    seed = compute.draw_seed(dropout)
    out, lse = compute.forward(query, key, value, bias, _options(scale, dropout, seed, is_causal))
    out = _length_first(out, query.dtype)
    return out, _padded(lse, query.shape[2], wants_lse), *_state(seed)


def _sdpa_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    options = _options(scale, dropout, int(seed) if dropout else 0, is_causal)
    lse = _unpadded(lse, query.shape[2])
    grads = compute.backward(grad, query, key, value, bias, out, lse, options, wanted[3])
    for_bias = _bias_gradient(grads[3], bias) if bias is not None and wanted[3] else None
    return *(_length_first(each, query.dtype) for each in grads[:3]), for_bias


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    bounds_q: Tensor | None,
    bounds_k: Tensor | None,
    max_q: int | None,
    max_k: int | None,
    dropout: float,
    mask_type: int,
    wants_lse: bool = False,
    *,
    scale: float | None = None,
    seqlen_k: Tensor | None = None,
    window_size: int | None = None,
) -> tuple[Any, ...]:
    _check(query, key, value, bias)
    if seqlen_k is not None or (bounds_q is not None and bias is not None):
        raise limits.refusal(
            "Variable-length efficient attention with seqlen_k or a bias",
            "kernel for that",
            "Use varlen_attn or scaled_dot_product_attention",
        )
    seed = compute.draw_seed(dropout)
    options = _options(scale, dropout, seed, mask_type, window_size)
    if bounds_q is None:
        max_q = query.shape[1]
        out, lse = compute.forward(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), bias, options
        )
        out, lse = _length_first(out, query.dtype).transpose(1, 2), _padded(lse, max_q, wants_lse)
    else:
        if max_q is None:
            raise RuntimeError("cu_seqlens_q requires max_seqlen_q")
        sequences = packed.sequences(query[0], key[0], bounds_q, bounds_k, max_q, key.shape[1])
        out, lse = packed.forward(query[0], key[0], value[0], sequences, options)
        out = out.unsqueeze(0).contiguous()
        lse = torch.stack([_padded(lse[:, span], max_q, wants_lse) for span, _ in sequences])
    return out, lse, *_state(seed), max_q, key.shape[1] if max_k is None else max_k


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    bounds_q: Tensor | None,
    bounds_k: Tensor | None,
    max_q: int,
    max_k: int,
    lse: Tensor,
    dropout: float,
    seed: Tensor,
    offset: Tensor,
    mask_type: int,
    for_bias: bool,
    *,
    scale: float | None = None,
    window_size: int | None = None,
    **tuning: Any,
) -> tuple[Tensor | None, ...]:
    options = _options(scale, dropout, int(seed) if dropout else 0, mask_type, window_size)
    if bounds_q is not None:
        grad, query, key, value, out = grad[0], query[0], key[0], value[0], out[0]
        sequences = packed.sequences(query, key, bounds_q, bounds_k, max_q, len(key))
        by_token = lse.new_zeros(query.shape[1::-1])
        for (span, _), row in zip(sequences, lse, strict=True):
            by_token[:, span] = _unpadded(row, len(query[span]))
        grads = packed.backward(grad, query, key, value, out, by_token, sequences, options)
        return *(each.unsqueeze(0) for each in grads), None
    grad, query, key, value, out = (each.transpose(1, 2) for each in (grad, query, key, value, out))
    lse = _unpadded(lse, query.shape[2])
    grads = compute.backward(grad, query, key, value, bias, out, lse, options, for_bias)
    return (
        *(each.transpose(1, 2) for each in map(laid_out_like, (query, key, value), grads)),
        _bias_gradient(grads[3], bias) if bias is not None and for_bias else None,
    )


OPS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_efficient_attention": _sdpa,
    "_scaled_dot_product_efficient_attention_backward": _sdpa_backward,
    "_efficient_attention_forward": _forward,
    "_efficient_attention_backward": _backward,
}
