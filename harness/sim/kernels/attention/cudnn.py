"""cuDNN's attention ops, on host views. Their causal mask starts at the top left."""

from typing import Any

import torch
from torch import Tensor

from harness.sim.kernels.attention import compute, packed
from harness.sim.kernels.attention.arguments import Arguments
from harness.sim.kernels.attention.compute import Options
from harness.sim.kernels.attention.flash import HALVES
from harness.sim.machine import CPU, limits


def _options(a: Arguments, seed: int) -> Options:
    return Options(a.scale, a.dropout_p, seed, after=0 if a.is_causal else None)


def forward(a: Arguments) -> tuple[Any, ...]:
    query, key, value = a.inputs
    if query.dtype not in HALVES or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("cuDNN attention needs query, key and value in float16 or bfloat16")
    has_cache = a.seqused_k is not None or a.block_table is not None
    if has_cache or not (a.cum_seq_q is None or a.bias is None):
        what = "Variable-length cuDNN attention with a cache of keys or a bias"
        raise limits.refusal(what, "kernel for that", "Use the flash backend")
    compute.warn_if_misaligned(query, key, value)
    options = _options(a, seed := a.seed())
    if a.cum_seq_q is None:
        out, lse = a.forward(options)
        (out,), lse = a.like_inputs([out]), lse.contiguous().unsqueeze(-1)
    else:
        out, lse = packed.forward(query, key, value, packed.sequences(a), options)
    lengths = (query.shape[2], key.shape[2]) if a.is_sdpa else (a.max_q, a.max_k)
    state = torch.tensor(seed, device=CPU), torch.tensor(0, device=CPU)
    return out, lse, None, None, *lengths, *state, None


def backward(a: Arguments) -> tuple[Tensor, ...]:
    options = _options(a, a.seed())
    if a.cum_seq_q is None:
        return a.like_inputs(a.backward(a.logsumexp.reshape(a.query.shape[:3]), options))
    return packed.backward(a.grad_out, *a.inputs, a.out, a.logsumexp, packed.sequences(a), options)
