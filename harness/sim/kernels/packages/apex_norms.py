"""Apex's ``fused_layer_norm_cuda``, which Megatron uses wherever it finds Apex."""

from typing import Any

import torch
from torch import Tensor

from harness.sim.machine import limits

__all__ = ["backward_affine", "forward_affine", "rms_backward_affine", "rms_forward_affine"]
PACKAGE, ADVICE = "Apex", "Use torch's LayerNorm or RMSNorm"

aten = torch.ops.aten


def _check(values: Tensor, weight: Tensor, keeps_only_output: bool = False) -> None:
    if not values.is_cuda:
        raise RuntimeError("input must be a CUDA tensor")
    if values.dtype != weight.dtype:
        raise RuntimeError(f"expected scalar type {values.dtype} but found {weight.dtype}")
    if keeps_only_output:
        raise limits.refusal("Apex's memory_efficient norm", "equivalent of it", "Pass False")


def _by_row(statistic: Tensor, values: Tensor, shape: list[int]) -> Tensor:
    return statistic.view(*values.shape[: -len(shape)], *[1] * len(shape))


def forward_affine(values: Tensor, shape: Any, weight: Tensor, bias: Tensor, eps: float) -> Any:
    _check(values, weight)
    out, mean, inverse = aten.native_layer_norm(values, shape, weight, bias, eps)
    return out, mean.flatten(), inverse.flatten()


def backward_affine(grad: Tensor, mean: Tensor, inverse: Tensor, values: Tensor, *rest: Any) -> Any:
    shape, weight, bias, _, *keeps_only_output = rest
    _check(values, weight, *keeps_only_output)
    statistics = (_by_row(each, values, shape) for each in (mean, inverse))
    wanted = [True] * 3
    return aten.native_layer_norm_backward(grad, values, shape, *statistics, weight, bias, wanted)


def rms_forward_affine(values: Tensor, shape: Any, weight: Tensor, eps: float) -> Any:
    _check(values, weight)
    out, inverse = aten._fused_rms_norm(values, shape, weight, eps)
    return out, inverse.flatten()


def rms_backward_affine(grad: Tensor, inverse: Tensor, values: Tensor, *rest: Any) -> Any:
    shape, weight, _, *keeps_only_output = rest
    _check(values, weight, *keeps_only_output)
    inverse = _by_row(inverse, values, shape)
    return aten._fused_rms_norm_backward(grad, values, shape, inverse, weight, [True] * 2)
