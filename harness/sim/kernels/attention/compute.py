"""Attention's arithmetic on the host, for tensors of shape (batch, heads, length, features).

Backward works from the output and log-sum-exp that it is given, as CUDA's kernels do. Ring
attention depends on that: it passes those of the whole sequence along with one block of keys.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.sim.machine import CPU, limits

_fused: Any = torch._scaled_dot_product_flash_attention_for_cpu
_fused_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default._op


class Options(NamedTuple):
    """Everything about one call of attention but its tensors."""

    scale: float | None
    dropout: float = 0.0
    seed: int = 0
    # How many keys before and after its own position a query sees. None is all of them.
    before: int | None = None
    after: int | None = None
    aligns_ends: bool = False  # whether the last query, not the first, is level with its key
    blind_lse: float = 0.0  # the log-sum-exp of a query that sees no key
    softcap: float | None = None  # a bound on the scores, if it is positive
    slopes: Tensor | None = None  # ALiBi's, for each head or for each sequence and head


def draw_seed(dropout: float) -> int:
    """Draw dropout's seed. The default generator then holds the device's random numbers."""
    if not 0 <= dropout <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout}")
    return int(torch.randint(2**62, (), device=CPU)) if dropout else 0


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    if _suits_fused(query, key, value, options):
        *inputs, mask = _in_float32(query, key, value, bias)
        out, lse = _fused(*inputs, 0.0, options.after == 0, attn_mask=mask, scale=options.scale)
        return out.to(query.dtype), lse
    scores = _scores(query, key, bias, options)
    lse = scores.logsumexp(-1)
    lse.masked_fill_(lse == -torch.inf, options.blind_lse)
    weights = (scores - lse.unsqueeze(-1)).exp() * _dropout_factors(scores, options)
    return (weights @ value.float()).to(query.dtype), lse


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    options: Options,
    for_bias: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of the query, key and value, and then of the bias if it is asked for."""
    keys, values = _for_each_head(key, query), _for_each_head(value, query)
    rest: tuple[Tensor, ...] = ()
    if not for_bias and _suits_fused(query, keys, values, options):
        out = out if out.stride(3) == 1 else out.contiguous()
        *tensors, mask = _in_float32(grad, query, keys, values, out, lse, bias)
        for_query, for_keys, for_values = _fused_backward(
            *tensors, 0.0, options.after == 0, attn_mask=mask, scale=options.scale
        )
    else:
        scores = _scores(query, keys, bias, options)
        weights = (scores - lse.unsqueeze(-1)).exp()
        kept, grad = _dropout_factors(scores, options), grad.float()
        for_values = (weights * kept).mT @ grad
        for_weights = (grad @ values.float().mT) * kept
        for_scores = weights * (for_weights - (grad * out).sum(-1, keepdim=True))
        if (cap := options.softcap or 0) > 0:
            uncapped = query.float() @ keys.float().mT * _scale(query, options)
            for_scores *= 1 - (uncapped / cap).tanh().square()
        for_query = for_scores @ keys.float() * _scale(query, options)
        for_keys = for_scores.mT @ query.float() * _scale(query, options)
        if for_bias and bias is not None:
            rest = (for_scores.sum_to_size(bias.shape),)
    return for_query, _over_groups(for_keys, key), _over_groups(for_values, value), *rest


def misaligned(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    """The first input with a row that does not start at a multiple of 16 bytes."""
    for name, each in (("query", query), ("key", key), ("value", value)):
        rows = zip(each.shape, each.stride()[:-1], strict=False)
        steps = [step for size, step in rows if size > 1]
        if math.gcd(each.storage_offset(), *steps) * each.itemsize % 16:
            return name
    return None


def warn_if_misaligned(query: Tensor, key: Tensor, value: Tensor) -> None:
    if name := misaligned(query, key, value):
        limits.warn_unchecked(
            f"attention on a {name} whose rows do not start at multiples of 16 bytes",
            "A fused kernel may fail on a misaligned address. Pass a clone of it",
        )


def laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    """``values`` in the dtype of ``model``, and with its order of dimensions in memory."""
    if model.shape == values.shape:
        if model.stride() == values.stride():
            return values.to(model.dtype)
        return torch.empty_like(model).copy_(values)
    order = sorted(range(model.ndim), key=model.stride, reverse=True)
    return torch.empty_permuted(values.shape, order, dtype=model.dtype, device=CPU).copy_(values)


def _in_float32(*tensors: Tensor | None) -> list[Any]:
    """Widen the inputs of the CPU's fused kernel, which may be slow in 16 bits."""
    return [None if each is None else _widened(each) for each in tensors]


def _widened(tensor: Tensor) -> Tensor:
    if tensor.itemsize != 2:
        return tensor
    # A mask that all heads share is not copied for each.
    distinct = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    return distinct.float().expand(tensor.shape)


def _suits_fused(query: Tensor, key: Tensor, value: Tensor, options: Options) -> bool:
    """Tell whether the CPU's fused kernel serves, which is quicker."""
    is_level = not options.aligns_ends or query.shape[2] == key.shape[2]
    return (
        not (options.dropout or options.softcap)
        and options.slopes is None
        and options.before is None
        and (options.after is None or (options.after == 0 and is_level))
        and (options.scale is None or options.scale > 0)  # it masks first, and then scales
        and query.shape[3] == value.shape[3]
        and query.numel() > 0
        and key.numel() > 0
    )


def _scale(query: Tensor, options: Options) -> float:
    return query.shape[-1] ** -0.5 if options.scale is None else options.scale


def _scores(query: Tensor, key: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    scores = query.float() @ key.float().mT * _scale(query, options)
    if (cap := options.softcap or 0) > 0:
        scores = (scores / cap).tanh() * cap
    if bias is not None:
        scores += bias
    queries, keys = scores.shape[-2:]
    positions = torch.arange(queries, device=CPU) + (keys - queries if options.aligns_ends else 0)
    ahead = torch.arange(keys, device=CPU) - positions.unsqueeze(1)
    if options.slopes is not None:
        # The causal kernel counts from the first key, which shows only in the log-sum-exp.
        is_causal = options.before is None and options.after == 0
        closeness = ahead + positions.unsqueeze(1) if is_causal else -ahead.abs()
        scores += options.slopes[..., None, None] * closeness
    if options.before is not None:
        scores.masked_fill_(ahead < -options.before, -torch.inf)
    if options.after is not None:
        scores.masked_fill_(ahead > options.after, -torch.inf)
    return scores


def _dropout_factors(scores: Tensor, options: Options) -> Tensor | float:
    if options.dropout in (0, 1):
        return 1 - options.dropout
    generator = torch.Generator().manual_seed(options.seed)
    draws = torch.rand(scores.shape, generator=generator, dtype=torch.float32, device=CPU)
    return (draws >= options.dropout).float() / (1 - options.dropout)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Repeat the keys or values that neighbouring heads share, in grouped-query attention."""
    heads, groups = query.shape[1], shared.shape[1]
    if heads == groups:
        return shared
    if heads % groups:
        raise RuntimeError("Number of heads in key/value must divide number of heads in query")
    return shared.repeat_interleave(heads // groups, dim=1)


def _over_groups(grad: Tensor, shared: Tensor) -> Tensor:
    groups = shared.shape[1]
    return grad if grad.shape[1] == groups else grad.unflatten(1, (groups, -1)).sum(2)
