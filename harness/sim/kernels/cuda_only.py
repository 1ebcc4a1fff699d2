"""Small ops that torch has only for CUDA, or has in another form on the CPU, on host views."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.sim.machine import limits
from harness.sim.ops import registration

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


def _product(multiply: Callable[..., Tensor], /, *args: Any, **options: Any) -> Tensor:
    """A matrix product with ``out_dtype``, which is its last positional argument."""
    *operands, dtype = args
    given = operands[-1].dtype
    if operands[-2].dtype != given:
        raise RuntimeError("input dtypes must be the same")
    if dtype != given and not (dtype is torch.float32 and given in _HALVES):
        raise RuntimeError(
            "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs, "
            f"but got {dtype} for {given}"
        )
    return multiply(*(each.to(dtype) for each in operands), **options)


def _scaled_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if left.itemsize != 1 or right.itemsize != 1 or not left.is_floating_point():
        raise RuntimeError(f"Expected float8 matrices, but got {left.dtype} and {right.dtype}")
    if left.stride(1) != 1 or right.stride(0) != 1:
        raise RuntimeError(
            "Only multiplication of row-major and column-major matrices is supported"
        )
    if right.shape[0] % 16 or right.shape[1] % 16:
        raise RuntimeError(f"mat2 shape {tuple(right.shape)} must be divisible by 16")
    shapes = left_scale.shape, right_scale.shape
    is_by_row = shapes == ((len(left), 1), (1, right.shape[1]))
    is_by_tensor = left_scale.numel() == right_scale.numel() == 1
    if not (is_by_row or is_by_tensor) or {left_scale.dtype, right_scale.dtype} != {torch.float32}:
        raise limits.refusal(
            "_scaled_mm with these scales",
            "scaling by blocks",
            "Use float32 scales: one for each matrix, or of shapes (rows, 1) and (1, columns)",
        )
    result = left.float() @ right.float() * left_scale.view(-1, 1) * right_scale.view(1, -1)
    if bias is not None:
        result += bias
    dtype = dtype or left.dtype
    if dtype.itemsize == 1:  # only a float8 result is scaled, and it saturates
        limit = torch.finfo(dtype).max
        result = (result if result_scale is None else result * result_scale).clamp(-limit, limit)
    return result.to(dtype)


def _fused_dropout(values: Tensor, keep: float, generator: None = None) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(values, dtype=torch.uint8).bernoulli_(keep)
    return _masked_scale(values, mask, 1 / keep), mask


def _masked_scale(values: Tensor, mask: Tensor, scale: float) -> Tensor:
    return values * mask * scale


def _rms_norm_backward(
    grad: Tensor,
    values: Tensor,
    shape: list[int],
    inverse_rms: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    dims = list(range(-len(shape), 0))
    grad = grad.to(inverse_rms.dtype)
    inverse_rms = inverse_rms.reshape(*values.shape[: -len(shape)], *[1] * len(shape))
    normalized = values * inverse_rms
    for_values = for_weight = None
    if wanted[0]:
        weighted = grad if weight is None else grad * weight
        projected = weighted - normalized * (weighted * normalized).mean(dims, keepdim=True)
        for_values = (projected * inverse_rms).to(values.dtype).contiguous()
    if wanted[1] and weight is not None:
        for_weight = (grad * normalized).sum_to_size(weight.shape).to(weight.dtype)
    return for_values, for_weight


def _rms_norm(*args: Any) -> tuple[Tensor, ...]:
    return tuple(each.contiguous() for each in aten._fused_rms_norm.default(*args))


def _widened(args: tuple[Any, ...]) -> list[Any]:
    return [each.float() if getattr(each, "dtype", None) in _HALVES else each for each in args]


def _layer_norm(*args: Any) -> tuple[Tensor, ...]:
    """CUDA keeps the statistics of a 16-bit input in float32."""
    out, *statistics = torch.native_layer_norm(*_widened(args))
    return out.to(args[0].dtype), *statistics


def _layer_norm_backward(*args: Any) -> tuple[Tensor | None, ...]:
    grads = aten.native_layer_norm_backward.default(*_widened(args))
    return tuple(None if each is None else each.to(args[1].dtype) for each in grads)


def _nansum(values: Tensor, *args: Any, **options: Any) -> Any:
    """Sum without NaNs, also for complex numbers, which CUDA takes."""
    if not values.is_complex():
        return torch.nansum(values, *args, **options)
    dtype = options.pop("dtype", None) or options.get("out", values).dtype
    total = values.to(torch.complex128).masked_fill(values.isnan(), 0).sum(*args).to(dtype)
    return options["out"].resize_(total.shape).copy_(total) if options else total


def _softmax(op: Any, values: Tensor, dim: int, half_to_float: bool) -> Any:
    return op(values.float() if half_to_float else values, dim, False)


def _softmax_backward(op: Any, grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Any:
    return op(grad, out, dim, grad.dtype).to(dtype)


def install() -> None:
    registration.supply(
        {
            f"{multiply.__name__}.{overload}": functools.partial(_product, multiply)
            for multiply in (torch.mm, torch.addmm, torch.bmm, torch.baddbmm)
            for overload in ("dtype", "dtype_out")
        }
    )
    registration.supply(
        {
            "_fused_dropout": _fused_dropout,
            "_masked_scale": _masked_scale,
            "_fused_rms_norm_backward": _rms_norm_backward,
            "_fused_rms_norm": _rms_norm,
            "_scaled_mm": _scaled_mm,
            "native_layer_norm": _layer_norm,
            "native_layer_norm_backward": _layer_norm_backward,
            "nansum": _nansum,
            "nansum.out": _nansum,
        }
    )
    for op in ("_softmax", "_log_softmax"):
        backward = f"{op}_backward_data"
        registration.supply(
            {
                op: functools.partial(_softmax, getattr(torch, op)),
                backward: functools.partial(_softmax_backward, getattr(torch, backward)),
            }
        )
