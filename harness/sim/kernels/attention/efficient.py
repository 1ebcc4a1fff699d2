"""The memory-efficient attention ops, on host views.

In memory, length comes before heads. The log-sum-exp is padded with infinity to a multiple of
32 queries.
"""

from typing import Any

import torch
from torch import Tensor

from harness._util.callers import where
from harness.sim.kernels.attention import compute, packed
from harness.sim.kernels.attention.arguments import Arguments
from harness.sim.kernels.attention.compute import Options
from harness.sim.machine import CPU, limits, machine
from harness.sim.ops.call import OnHost

_FROM_BOTTOM_RIGHT = 2  # a custom_mask_type. 0 is no mask, and 1 is causal from the top left.


def dtypes() -> tuple[torch.dtype, ...]:
    return torch.float16, *[torch.bfloat16] * machine.model.has_bfloat16, torch.float32


def _check(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> None:
    if query.dtype not in dtypes() or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"query, key and value must all have one of the dtypes {dtypes()}")
    if query.stride(-1) != 1 or key.stride(-1) != 1 or value.stride(-1) != 1:
        raise RuntimeError("the last dimension of query, key and value must be contiguous")
    if name := compute.misaligned(query, key, value):
        raise RuntimeError(
            f"{name} is not correctly aligned: CUDA's efficient attention needs each row to start "
            f"at a multiple of 16 bytes. Pass a clone of it. Called at {where()}."
        )
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")


def _options(a: Arguments, seed: int) -> Options:
    before = a.window_size - 1 if a.window_size else None
    after = 0 if a.is_causal or a.custom_mask_type else None
    aligns_ends = a.custom_mask_type == _FROM_BOTTOM_RIGHT
    return Options(a.scale, a.dropout_p, seed, before, after, aligns_ends)


def _padded(lse: Tensor, queries: int, is_wanted: bool) -> Tensor:
    width = -(-queries // 32) * 32 if is_wanted else 0
    return torch.constant_pad_nd(lse, (0, width - lse.shape[-1]), torch.inf).contiguous()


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
    return lse.narrow(-1, 0, queries)


def forward(a: Arguments) -> tuple[Any, ...]:
    query, key, value = a.inputs
    _check(query, key, value, a.bias)
    if a.seqlen_k is not None or (a.cum_seq_q is not None and a.bias is not None):
        what = "Variable-length efficient attention with seqlen_k or a bias"
        raise limits.refusal(what, "kernel for that", "Use varlen_attn or dense attention")
    options, wants_lse, max_q = _options(a, seed := a.seed()), a.compute_log_sumexp, a.max_q
    if a.cum_seq_q is None:
        out, lse = a.forward(options)
        max_q = out.shape[2]
        out, lse = a.turn(_length_first(out, query.dtype)), _padded(lse, max_q, wants_lse)
    elif max_q is None:
        raise RuntimeError("cu_seqlens_q requires max_seqlen_q")
    else:
        sequences = packed.sequences(a, is_batch_of_one=True)
        out, lse = packed.forward(query[0], key[0], value[0], sequences, options)
        out = out.unsqueeze(0).contiguous()
        lse = torch.stack([_padded(lse[:, span], max_q, wants_lse) for span, _ in sequences])
    state = (OnHost(torch.scalar_tensor(n, dtype=torch.int64, device=CPU)) for n in (seed, 0))
    lengths = () if a.is_sdpa else (max_q, key.shape[1] if a.max_k is None else a.max_k)
    return out, lse, *state, *lengths


def backward(a: Arguments) -> tuple[Tensor | None, ...]:
    options = _options(a, a.seed())
    if a.cum_seq_q is not None:
        grad, query, key, value, out = (each[0] for each in (a.grad_out, *a.inputs, a.out))
        sequences = packed.sequences(a, is_batch_of_one=True)
        by_token = a.logsumexp.new_zeros(query.shape[1::-1])
        for (span, _), row in zip(sequences, a.logsumexp, strict=True):
            by_token[:, span] = _unpadded(row, len(query[span]))
        grads = packed.backward(grad, query, key, value, out, by_token, sequences, options)
        return *(each.unsqueeze(0) for each in grads), None
    for_bias = a.bias is not None and (a.grad_input_mask[3] if a.is_sdpa else a.bias_requires_grad)
    grads = a.backward(_unpadded(a.logsumexp, a.turn(a.query).shape[2]), options, for_bias)
    of_bias = _bias_gradient(grads[3], a.bias) if for_bias else None
    if a.is_sdpa:
        return *(_length_first(each, a.query.dtype) for each in grads[:3]), of_bias
    return *a.like_inputs(grads), of_bias
