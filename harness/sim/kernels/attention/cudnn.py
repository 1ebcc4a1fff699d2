"""cuDNN's attention ops, on host views. Their causal mask starts at the top left."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.sim.kernels.attention import compute, packed
from harness.sim.kernels.attention.compute import Options, laid_out_like
from harness.sim.kernels.attention.flash import HALVES
from harness.sim.machine import CPU, limits


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    bounds_q: Tensor | None,
    bounds_k: Tensor | None,
    max_q: int,
    max_k: int,
    wants_lse: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    wants_debug_mask: bool = False,
    *,
    scale: float | None = None,
    **cache: Tensor | None,
) -> tuple[Any, ...]:
    if query.dtype not in HALVES or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("cuDNN attention needs query, key and value in float16 or bfloat16")
    if any(each is not None for each in cache.values()) or not (bounds_q is None or bias is None):
        raise limits.refusal(
            "Variable-length cuDNN attention with a cache of keys or a bias",
            "kernel for that",
            "Use the flash backend",
        )
    compute.warn_if_misaligned(query, key, value)
    seed = compute.draw_seed(dropout)
    options = Options(scale, dropout, seed, after=0 if is_causal else None)
    if bounds_q is None:
        out, lse = compute.forward(query, key, value, bias, options)
        out, lse = laid_out_like(query, out), lse.contiguous().unsqueeze(-1)
    else:
        sequences = packed.sequences(query, key, bounds_q, bounds_k, max_q, max_k)
        out, lse = packed.forward(query, key, value, sequences, options)
    state = torch.tensor(seed, device=CPU), torch.tensor(0, device=CPU)
    return out, lse, None, None, max_q, max_k, *state, None


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    lengths = query.shape[2], key.shape[2]
    return _forward(query, key, value, bias, None, None, *lengths, *args, **kwargs)


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    bounds_q: Tensor | None,
    bounds_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    options = Options(scale, dropout, int(seed) if dropout else 0, after=0 if is_causal else None)
    if bounds_q is not None:
        sequences = packed.sequences(query, key, bounds_q, bounds_k, max_q, max_k)
        return packed.backward(grad, query, key, value, out, lse, sequences, options)
    lse = lse.reshape(query.shape[:3])
    grads = compute.backward(grad, query, key, value, bias, out, lse, options)
    return tuple(map(laid_out_like, (query, key, value), grads))


OPS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_cudnn_attention": _sdpa,
    "_scaled_dot_product_cudnn_attention_backward": _backward,
    "_cudnn_attention_forward": _forward,
    "_cudnn_attention_backward": _backward,
}
