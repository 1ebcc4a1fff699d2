"""flash-attn's dense and variable-length functions.

The four ops have the package's names and arguments, since ring attention calls them directly and
checkpointing policies list them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harness.sim.kernels.packages import flash_attn as kernels
from harness.sim.kernels.packages.extensions import refusing
from harness.sim.kernels.packages.flash_attn import Four

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
Window = tuple[int, int]

flash_attn_with_kvcache = refusing("flash_attn.flash_attn_with_kvcache", kernels.ADVICE)


def _op(*mutated: str) -> Callable[[Callable[..., Any]], Any]:
    def define(function: Callable[..., Any]) -> Any:
        name = f"flash_attn::{function.__name__}"
        op = torch.library.custom_op(name, function, mutates_args=mutated)
        op.register_fake(function)  # the ops that it calls have meta kernels
        return op

    return define


def _rows(*tensors: Tensor) -> list[Tensor]:
    return [each if each.stride(-1) == 1 else each.contiguous() for each in tensors]


# With one parameter on each line, the signatures would bury the rest.
# fmt: off
@_op()
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Four:
    return kernels.fwd(
        *_rows(q, k, v), None, alibi_slopes, dropout_p, softmax_scale, causal, window_size_left,
        window_size_right, softcap, return_softmax, None,
    )


@_op()
def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None,
) -> Four:
    return kernels.varlen_fwd(
        *_rows(q, k, v), None, cu_seqlens_q, cu_seqlens_k, None, None, block_table, alibi_slopes,
        max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, False, causal, window_size_left,
        window_size_right, softcap, return_softmax, None,
    )


@_op("dq", "dk", "dv")
def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float,
    causal: bool, window_size_left: int, window_size_right: int, softcap: float,
    alibi_slopes: Tensor | None, deterministic: bool, rng_state: Tensor | None = None,
) -> Tensor:
    return kernels.bwd(
        *_rows(dout, q, k, v, out), softmax_lse, dq, dk, dv, alibi_slopes, dropout_p, softmax_scale,
        causal, window_size_left, window_size_right, softcap, deterministic, None, rng_state,
    )[3]


@_op("dq", "dk", "dv")
def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int, dropout_p: float,
    softmax_scale: float, causal: bool, window_size_left: int, window_size_right: int,
    softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    return kernels.varlen_bwd(
        *_rows(dout, q, k, v, out), softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k,
        alibi_slopes, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, False, causal,
        window_size_left, window_size_right, softcap, deterministic, None, rng_state,
    )[3]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(
        (q, k, v), (), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:
    kernels.refuse(block_table=block_table)
    return _attend(
        (q, k, v), (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), dropout_p,
        softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    return _attend((qkv,), (), *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    return _attend((q, kv), (), *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    return _attend((qkv,), (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), *args, **options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, *args: Any, **options: Any,
) -> Any:
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _attend((q, kv), lengths, *args, **options)


def _attend(
    inputs: tuple[Tensor, ...], lengths: tuple[Any, ...], dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    features = inputs[0].shape[-1]
    if features % 8:
        inputs = tuple(F.pad(each, (0, -features % 8)) for each in inputs)
    scale = features**-0.5 if softmax_scale is None else softmax_scale
    options = *lengths, dropout_p, scale, causal, *window_size, softcap, alibi_slopes
    flags = bool(lengths), deterministic, return_attn_probs and dropout_p > 0
    out, lse, draws = _Attention.apply(options, flags, *inputs)  # type: ignore[no-untyped-call]
    return (out[..., :features], lse, draws) if return_attn_probs else out[..., :features]
# fmt: on


def _unpacked(inputs: Any) -> list[Tensor]:
    """Return q, k and v. With fewer tensors than three, the last has the rest stacked."""
    return [*inputs] if len(inputs) == 3 else [*inputs[:-1], *inputs[-1].unbind(-3)]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, flags: Any, *inputs: Tensor) -> Any:
        ctx.options, (ctx.is_varlen, ctx.is_deterministic, returns_draws) = options, flags
        op = _flash_attn_varlen_forward if ctx.is_varlen else _flash_attn_forward
        out, lse, draws, state = op(*_unpacked(inputs), *options, returns_draws)
        ctx.save_for_backward(*inputs, out, lse, state)
        return out, lse, draws

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *ignored: Tensor) -> Any:
        *inputs, out, lse, state = ctx.saved_tensors
        grads = [torch.empty_like(each) for each in inputs]
        op = _flash_attn_varlen_backward if ctx.is_varlen else _flash_attn_backward
        tensors = grad, *_unpacked(inputs), out, lse, *_unpacked(grads)
        op(*tensors, *ctx.options, ctx.is_deterministic, state)
        return None, None, *grads
