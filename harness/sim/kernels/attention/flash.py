"""The FlashAttention ops, on host views. Their causal mask ends at the bottom right."""

from typing import Any

import torch
from torch import Tensor

from harness.sim.kernels.attention import compute, packed
from harness.sim.kernels.attention.arguments import Arguments
from harness.sim.kernels.attention.compute import Options
from harness.sim.machine import CPU, limits, machine

HALVES = (torch.float16, torch.bfloat16)
MAX_FEATURES = 256


def check(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not machine.model.has_flash_attention:
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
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


def _options(a: Arguments, seed: int) -> Options:
    sides = a.window_size_left, a.window_size_right
    before, after = (None if side is None or side < 0 else side for side in sides)
    after = 0 if a.is_causal else after
    return Options(a.scale, a.dropout_p, seed, before, after, True, torch.inf, a.softcap, a.slopes)


def forward(a: Arguments) -> Any:
    query, key, value = a.inputs
    check(query, key, value)
    if a.alibi_slopes is not None:
        advice = "Pass the bias to scaled_dot_product_attention as attn_mask"
        raise limits.refusal("Flash attention with alibi_slopes", "kernel for ALiBi", advice)
    if a.return_debug_mask:
        raise limits.refusal("return_debug_mask=True", "GPU tiles to lay it out by", "Pass False")
    options = _options(a, seed := a.seed())
    if a.cum_seq_q is None:
        out, lse = a.forward(options)
        (out,), lse = a.like_inputs([out]), lse.contiguous()
    elif a.seqused_k is None:
        if a.block_table is not None:
            raise RuntimeError("block_table requires seqused_k")
        out, lse = packed.forward(query, key, value, packed.sequences(a), options)
    else:
        cached = _cached_keys(key, a.cum_seq_k, a.seqused_k, a.block_table)
        queries = packed.spans(a.cum_seq_q, a.max_q, len(query), "q")
        key, value = key.flatten(0, -3), value.flatten(0, -3)
        out, lse = packed.forward(query, key, value, [*zip(queries, cached, strict=True)], options)
    if a.out is not None:
        a.out.copy_(out)
        return lse
    lengths = (None, None, query.shape[2], key.shape[2]) if a.is_sdpa else ()
    state = torch.tensor([seed, 0], dtype=torch.uint64, device=CPU)
    return out, lse, *lengths, state, state.new_zeros(()), query.new_empty(0)  # the last, unused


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


def backward(a: Arguments) -> tuple[Tensor, ...]:
    if a.grad_logsumexp is not None:
        what = "A gradient through flash attention's log-sum-exp"
        raise limits.refusal(what, "FA4 kernel", "Detach it")
    options = _options(a, a.seed())
    if a.cum_seq_q is None or a.is_sdpa:
        return a.like_inputs(a.backward(a.logsumexp, options))
    return packed.backward(a.grad_out, *a.inputs, a.out, a.logsumexp, packed.sequences(a), options)
