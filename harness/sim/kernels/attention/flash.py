"""The FlashAttention ops, on host views. Their causal mask ends at the bottom right.

The ``_scaled_dot_product`` ops put heads before length, and the others put length first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.sim.kernels.attention import compute, packed
from harness.sim.kernels.attention.compute import Options, laid_out_like
from harness.sim.machine import CPU, limits

HALVES = (torch.float16, torch.bfloat16)
MAX_FEATURES = 256


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.dtype not in HALVES:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("query, key and value must have the same dtype")
    if any(each.stride(-1) != 1 for each in (query, key, value)):
        raise RuntimeError("Input tensor must have contiguous last dimension")
    if (features := query.shape[-1]) % 8 or features > MAX_FEATURES:
        raise RuntimeError(f"head_size must be a multiple of 8, and at most {MAX_FEATURES}")
    if key.shape != value.shape or key.shape[-1] != features:
        raise RuntimeError("key and value must have one shape, and the head_size of the query")
    compute.warn_if_misaligned(query, key, value)


def _options(
    scale: float | None,
    dropout: float,
    seed: int,
    is_causal: bool,
    left: int | None = None,
    right: int | None = None,
) -> Options:
    before, after = (None if side is None or side < 0 else side for side in (left, right))
    return Options(scale, dropout, seed, before, 0 if is_causal else after, True, torch.inf)


def _state(seed: int, query: Tensor, wants_debug_mask: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The last three results of forward: the random state, an unused one, and the debug mask."""
    if wants_debug_mask:
        raise limits.refusal(
            "return_debug_mask=True", "GPU tiles to lay the mask out by", "Pass False"
        )
    state = torch.tensor([seed, 0], dtype=torch.uint64, device=CPU)
    return state, state.new_zeros(()), query.new_empty(0)


def _seed_in(state: Tensor, dropout: float) -> int:
    return int(state.tolist()[0]) if dropout else 0


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    wants_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    _check(query, key, value)
    seed = compute.draw_seed(dropout)
    out, lse = compute.forward(query, key, value, None, _options(scale, dropout, seed, is_causal))
    lengths = query.shape[2], key.shape[2]
    state = _state(seed, query, wants_debug_mask)
    return laid_out_like(query, out), lse.contiguous(), None, None, *lengths, *state


def _sdpa_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    bounds_q: Tensor | None,
    bounds_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    options = _options(scale, dropout, _seed_in(state, dropout), is_causal)
    grads = compute.backward(grad, query, key, value, None, out, lse, options)
    return tuple(map(laid_out_like, (query, key, value), grads))


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds_q: Tensor | None,
    bounds_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    wants_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    _check(query, key, value)
    if alibi_slopes is not None:
        raise limits.refusal(
            "Flash attention with alibi_slopes",
            "kernel for ALiBi",
            "Pass the bias to scaled_dot_product_attention as attn_mask",
        )
    seed = compute.draw_seed(dropout)
    options = _options(scale, dropout, seed, is_causal, window_size_left, window_size_right)
    if bounds_q is None:
        out, lse = compute.forward(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None, options
        )
        out, lse = laid_out_like(query, out.transpose(1, 2)), lse.contiguous()
    else:
        if seqused_k is None:
            if block_table is not None:
                raise RuntimeError("block_table requires seqused_k")
            sequences = packed.sequences(query, key, bounds_q, bounds_k, max_q, max_k)
        else:
            cached = _cached_keys(key, bounds_k, seqused_k, block_table)
            queries = packed.spans(bounds_q, max_q, len(query), "q")
            sequences = list(zip(queries, cached, strict=True))
            key, value = key.flatten(0, -3), value.flatten(0, -3)
        out, lse = packed.forward(query, key, value, sequences, options)
    return out, lse, *_state(seed, query, wants_debug_mask)


def _cached_keys(
    key: Tensor, bounds: Tensor | None, used: Tensor, pages: Tensor | None
) -> list[Tensor]:
    """The tokens in use for each sequence of a cache, which may be split into pages."""
    if pages is not None:
        size = key.shape[1]
        slots = (pages.unsqueeze(-1) * size + torch.arange(size, device=CPU)).flatten(1)
        return [row[:count] for row, count in zip(slots, used.tolist(), strict=True)]
    if bounds is None:
        raise RuntimeError("seqused_k requires cu_seqlens_k or block_table")
    starts = bounds[:-1].tolist()
    return [
        torch.arange(start, start + count, device=CPU)
        for start, count in zip(starts, used.tolist(), strict=True)
    ]


def _forward_into(out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result, lse, *_ = _forward(*args, **kwargs)
    out.copy_(result)
    return lse


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    bounds_q: Tensor | None,
    bounds_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    if grad_logsumexp is not None:
        raise limits.refusal(
            "A gradient through flash attention's log-sum-exp", "FA4 kernel", "Detach it"
        )
    seed = _seed_in(state, dropout)
    options = _options(scale, dropout, seed, is_causal, window_size_left, window_size_right)
    if bounds_q is not None:
        sequences = packed.sequences(query, key, bounds_q, bounds_k, max_q, max_k)
        return packed.backward(grad, query, key, value, out, lse, sequences, options)
    grad, query, key, value, out = (each.transpose(1, 2) for each in (grad, query, key, value, out))
    grads = compute.backward(grad, query, key, value, None, out, lse, options)
    return tuple(each.transpose(1, 2) for each in map(laid_out_like, (query, key, value), grads))


OPS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": _sdpa,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
}
