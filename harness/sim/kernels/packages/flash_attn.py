"""``flash_attn_2_cuda``, with the arguments that it has had since flash-attn 2.7."""

import functools
from typing import Any

import torch
from torch import Tensor

from harness.sim.kernels.attention import flash
from harness.sim.kernels.attention.arguments import Arguments
from harness.sim.kernels.packages.extensions import define
from harness.sim.machine import limits, machine

__all__ = ["bwd", "fwd", "varlen_bwd", "varlen_fwd"]
PACKAGE, ADVICE = "flash_attn", "Use flash_attn_func, or torch's scaled_dot_product_attention"

ops = torch.ops.simcuda
Four = tuple[Tensor, Tensor, Tensor, Tensor]
_DENSE = None, None, 0, 0  # in place of the cumulative and the longest lengths
_SHARED = (
    "Tensor query, Tensor key, Tensor value, Tensor? slopes, Tensor? cum_seq_q, Tensor? cum_seq_k, "
    "SymInt max_q, SymInt max_k, float dropout_p, float scale, bool is_causal, "
    "int window_size_left, int window_size_right, float softcap"
)


def _check(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, *rest: Any) -> None:
    """Check what needs no values, so that ``shapes_only`` finds it too."""
    bounds_q, bounds_k, _, _, dropout, *_, softcap = rest
    if not q.is_cuda:
        raise RuntimeError("q must be on CUDA")
    flash.check(q, k, v)
    rank, batch = (4, len(q)) if bounds_q is None else (3, len(bounds_q) - 1)
    if q.ndim != rank or k.ndim != rank or (bounds_q is None and len(k) != batch):
        form = "batch_size, seqlen" if bounds_q is None else "total"
        raise RuntimeError(f"q and k must have shape ({form}, num_heads, head_size)")
    if any(each is not None and each.dtype != torch.int32 for each in (bounds_q, bounds_k)):
        raise RuntimeError("cu_seqlens_q and cu_seqlens_k must have dtype int32")
    if (heads := q.shape[-2]) % k.shape[-2]:
        raise RuntimeError("Number of heads in key/value must divide number of heads in query")
    if softcap > 0 and dropout:
        raise RuntimeError("Softcapping does not support dropout for now")
    if slopes is not None and slopes.dtype != torch.float32:
        raise RuntimeError("ALiBi slopes must have dtype fp32")
    if slopes is not None and slopes.shape not in ((heads,), (batch, heads)):
        raise RuntimeError("ALiBi slopes must have shape (num_heads) or (batch_size, num_heads)")


def _forward(out: Tensor | None, *shared: Any) -> Four:
    _check(*shared)
    result, lse, state = ops.flash_attn_forward(*shared)
    return result if out is None else out.copy_(result), lse, result.new_empty(0), state


def refuse(**given: Any) -> None:
    for name, value in given.items():
        if value is not None and value is not False:
            raise limits.refusal(f"flash_attn with {name}", "equivalent of it", "Leave it out")


def fwd(*args: Any) -> Four:
    q, k, v, out, slopes, *options, returns_softmax, generator = args
    refuse(return_softmax=returns_softmax, generator=generator)
    return _forward(out, q, k, v, slopes, *_DENSE, *options)


def varlen_fwd(*args: Any) -> Four:
    q, k, v, out, *rest = args
    bounds_q, bounds_k, used, pad, pages, slopes, max_q, max_k, dropout, scale = rest[:10]
    zeroes, *options, returns_softmax, generator = rest[10:]
    refuse(seqused_k=used, leftpad_k=pad, block_table=pages, zero_tensors=zeroes)
    refuse(return_softmax=returns_softmax, generator=generator)
    lengths = bounds_q, bounds_k, int(max_q), int(max_k)
    return _forward(out, q, k, v, slopes, *lengths, dropout, scale, *options)


def _backward(tensors: Any, slopes: Any, lengths: Any, *rest: Any) -> Four:
    grad, q, k, v, out, lse, *targets = tensors
    *options, is_deterministic, _, state = rest
    _check(q, k, v, slopes, *lengths, *options)
    if not grad.dtype == out.dtype == q.dtype:
        raise RuntimeError("query, out and dout must have the same dtype")
    dq, dk, dv = (
        torch.empty_like(like) if each is None else each
        for each, like in zip(targets, (q, k, v), strict=True)
    )
    sums, *temporaries = _backward_memory(q, k, lengths[0], is_deterministic)
    shared = q, k, v, slopes, *lengths, *options
    ops.flash_attn_backward_(*shared, grad, out, lse, state, dq=dq, dk=dk, dv=dv)
    del temporaries
    return dq, dk, dv, sums


def _backward_memory(q: Tensor, k: Tensor, bounds: Any, is_deterministic: bool) -> list[Tensor]:
    """Allocate as ``flash_api.cpp`` does: row sums, dq in float32, and dk and dv for each head."""
    heads, features = q.shape[-2:]
    batch = len(q) if bounds is None else len(bounds) - 1
    dense = batch, heads, q.shape[1] + -q.shape[1] % 128
    rows = dense if bounds is None else (heads, len(q) + 128 * batch)
    features += -features % (32 if features <= 128 else 64)
    splits = -(-machine.model.processors // (batch * heads)) if is_deterministic else 1
    wide = [q.new_empty(shape, dtype=torch.float32) for shape in (rows, (splits, *rows, features))]
    by_head = *k.shape[:-2], *q.shape[-2:]
    return wide + [k.new_empty(by_head) for _ in range(2 * (k.shape[-2] != heads))]


def bwd(*args: Any) -> Four:
    return _backward(args[:9], args[9], _DENSE, *args[10:])


def varlen_bwd(*args: Any) -> Four:
    bounds_q, bounds_k, slopes, max_q, max_k, dropout, scale, zeroes, *rest = args[9:]
    refuse(zero_tensors=zeroes)
    lengths = bounds_q, bounds_k, int(max_q), int(max_k)
    return _backward(args[:9], slopes, lengths, dropout, scale, *rest)


def _arguments(name: str, *args: Any, **kwargs: Any) -> Arguments:
    a = Arguments(f"simcuda::{name}", args, kwargs)
    keys = a.key.shape[1] if a.cum_seq_q is None else a.max_k
    for side in ("window_size_left", "window_size_right"):
        if getattr(a, side) >= keys:  # flash_attn drops it, though a query may be further away
            setattr(a, side, -1)
    return a


def _compute_forward(*args: Any) -> tuple[Tensor, ...]:
    out, lse, state, *_ = flash.forward(_arguments("flash_attn_forward", *args))
    return out, lse, state.to(torch.int64)


def _compute_backward(*args: Any, **targets: Tensor) -> None:
    grads = flash.backward(_arguments("flash_attn_backward_", *args))
    for name, grad in zip(("dq", "dk", "dv"), grads, strict=True):
        targets[name].copy_(grad)


def _plan_forward(q: Tensor, k: Tensor, v: Tensor, _: Any, bounds: Any, *rest: Any) -> Any:
    rows = (len(q), q.shape[2], q.shape[1]) if bounds is None else (q.shape[1], len(q))
    new = functools.partial(torch.empty, device=q.device)
    return torch.empty_like(q), new(rows, dtype=torch.float32), new(2, dtype=torch.int64)


def install() -> None:
    forward = f"flash_attn_forward({_SHARED}) -> (Tensor, Tensor, Tensor)"
    define(forward, _compute_forward, _plan_forward, is_random=True)
    define(
        f"flash_attn_backward_({_SHARED}, Tensor grad_out, Tensor out, Tensor logsumexp, "
        "Tensor? rng_state, *, Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv) -> ()",
        _compute_backward,
    )
