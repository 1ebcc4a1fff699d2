"""The ops behind ``SyncBatchNorm``, which torch has only for CUDA. They run on host views.

Channels are dimension 1. As on CUDA, statistics of 16-bit inputs are in float32.
"""

import torch
from torch import Tensor

from harness.sim.machine import CPU
from harness.sim.ops import registration


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    """One value for each channel, shaped to broadcast against ``like``."""
    return values.reshape(like.shape[1], *[1] * (like.ndim - 2))


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    padded = variance + eps
    return padded.rsqrt().masked_fill_(padded == 0, 0)


def _stats(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widened(batch), _other_dims(batch), correction=0)
    return mean, _inverse_deviation(variance, eps)


def _gather_stats(
    batch: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    """Pool the ranks' statistics, which come one rank to a row, and update the running ones."""
    counts = torch.as_tensor(counts, dtype=torch.double, device=CPU).expand(len(means))
    total = counts.sum()
    shares = counts.unsqueeze(1) / total
    mean = (shares * means).sum(0)
    spreads = inverse_deviations.double() ** -2 - eps + (means - mean) ** 2
    variance = (shares * spreads).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running.double() + momentum * new)
    dtype = torch.promote_types(batch.dtype, torch.float32)
    return mean.to(dtype), (variance + eps).rsqrt().to(dtype)


def _normalize(
    batch: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    gain = inverse_deviation if weight is None else inverse_deviation * weight
    result = (_widened(batch) - _by_channel(mean, batch)) * _by_channel(gain, batch)
    if bias is not None:
        result += _by_channel(bias, batch)
    return (torch.empty_like(batch) if out is None else out.resize_as_(batch)).copy_(result)


def _backward_reduce(
    grad: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    """This rank's part of two sums that all ranks need, and its weight's and bias's gradients."""
    grad, dims = _widened(grad), _other_dims(batch)
    plain = grad.sum(dims)
    centred = (grad * (_widened(batch) - _by_channel(mean, batch))).sum(dims)
    dtype = mean.dtype if weight is None else weight.dtype
    return (
        plain if for_input else None,
        centred if for_input else None,
        (centred * inverse_deviation).to(dtype) if for_weight else None,
        plain.to(dtype, copy=True) if for_bias else None,
    )


def _backward_input(
    grad: Tensor,
    batch: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _by_channel(inverse_deviation**2 * centred_sum / total, batch)
    through_variance = (_widened(batch) - _by_channel(mean, batch)) * slope
    result = _widened(grad) - _by_channel(plain_sum / total, batch) - through_variance
    gain = inverse_deviation if weight is None else inverse_deviation * weight
    return torch.empty_like(batch).copy_(result * _by_channel(gain, batch))


def install() -> None:
    registration.supply(
        {
            "batch_norm_stats": _stats,
            "batch_norm_gather_stats": _gather_stats,
            "batch_norm_gather_stats_with_counts": _gather_stats,
            "batch_norm_elemt": _normalize,
            "batch_norm_elemt.out": _normalize,
            "batch_norm_backward_reduce": _backward_reduce,
            "batch_norm_backward_elemt": _backward_input,
        }
    )
