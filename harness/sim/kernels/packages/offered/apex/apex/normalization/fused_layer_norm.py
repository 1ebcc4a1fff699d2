"""The autograd function by which Megatron normalises, once it has found Apex."""

from typing import Any

import torch
from torch import Tensor

from harness.sim.kernels.packages import apex_norms


class FusedLayerNormAffineFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Any:
        ctx.shape, ctx.rest = options[0], options[1:]  # eps, and perhaps memory_efficient
        values = values.contiguous()
        out, mean, inverse = apex_norms.forward_affine(values, ctx.shape, weight, bias, options[1])
        ctx.save_for_backward(mean, inverse, values, weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        mean, inverse, values, *weights = ctx.saved_tensors
        grad, rest = grads[0].contiguous(), (ctx.shape, *weights, *ctx.rest)
        results = apex_norms.backward_affine(grad, mean, inverse, values, *rest)
        return *results, None, *[None] * len(ctx.rest)
