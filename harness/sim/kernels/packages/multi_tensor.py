"""Apex's ``amp_C``: kernels over lists of tensors. DeepSpeed's Adam is a copy of its own."""

import numpy
import torch
from torch import Tensor

from harness._util.callers import where
from harness.sim.kernels.packages.extensions import define

__all__ = [
    "multi_tensor_adam",
    "multi_tensor_adam_capturable",
    "multi_tensor_adam_capturable_master",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
]
PACKAGE, ADVICE = "Apex", "Use FusedAdam, or an optimizer of torch's"

ops = torch.ops.simcuda
Lists = list[list[Tensor]]
_DENSE = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


def check(lists: Lists, dtypes: list[torch.dtype]) -> None:
    """Check what the launcher does, and that each list has the dtype as which it is read."""
    if not (lists[0] and (device := lists[0][0].device).type == "cuda"):
        raise RuntimeError("expected input to be on cuda")
    for tensors, dtype in zip(lists, dtypes, strict=True):
        if len(tensors) != len(lists[0]):
            raise RuntimeError("Size mismatch among tensor lists")
        for each, first in zip(tensors, lists[0], strict=True):
            if not any(each.is_contiguous(memory_format=order) for order in _DENSE):
                raise RuntimeError("A tensor was not contiguous.")
            if each.device != device:
                raise RuntimeError("A tensor was not on the same device as the first tensor")
            if each.numel() != first.numel():
                raise RuntimeError("Size mismatch")
            require_dtype(each, dtype)


def require_dtype(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise RuntimeError(
            f"the fused kernel reads a tensor of {tensor.dtype} as {dtype}. It does not check "
            "this, and would compute garbage. Give the gradients and the optimizer's state the "
            f"dtypes that it made them in. Called at {where()}."
        )


def adam(lists: Lists, *numbers: float, grad_scale: float = 1.0) -> None:
    """Take a step, with the arguments of ``multi_tensor_adam`` and no checks."""
    ops._foreach_adam_(*lists, *map(float, numbers), grad_scale)


def multi_tensor_adam(chunk: int, overflow: Tensor, lists: Lists, *numbers: float) -> None:
    check(lists, [lists[0][0].dtype] * 2 + [torch.float32] * 2)
    adam(lists, *numbers)


def multi_tensor_adam_capturable(
    chunk: int, overflow: Tensor, lists: Lists, *rest: float | Tensor
) -> None:
    dtypes = [lists[0][0].dtype] * 2 + [torch.float32] * (len(lists) - 2)
    check(lists, dtypes)
    masters = lists[4] if len(lists) > 4 else lists[1]
    ops._foreach_adam_capturable_(*lists[:4], masters, overflow, *rest)


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


def multi_tensor_scale(chunk: int, overflow: Tensor, lists: Lists, scale: float) -> None:
    check(lists, [each[0].dtype for each in lists])
    ops._foreach_scale_(*lists, overflow, float(scale))


@torch.no_grad()
def multi_tensor_l2norm(
    chunk: int, overflow: Tensor, lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    check(lists, [lists[0][0].dtype])
    norms = torch.stack(torch._foreach_norm(lists[0], 2, torch.float32))
    total = torch.linalg.vector_norm(norms, dim=0, keepdim=True)
    overflow.masked_fill_(~total.isfinite(), 1)
    return total, norms if per_tensor else norms.new_empty(0)


def _flat(tensor: Tensor) -> Tensor:
    """The kernels pair elements by their place in memory, whatever the shapes."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def _step(tensors: tuple[Tensor, ...], *numbers: float) -> Tensor:
    """Update the moments, and return the new weights. The kernels compute in float32."""
    rate, beta1, beta2, eps, step, is_decoupled, corrects, decay, scale = (
        float(numpy.float32(each)) for each in numbers
    )
    grad, weights, mean, square = (_flat(each).float() for each in tensors)
    grad = grad * scale if is_decoupled else grad * scale + decay * weights
    mean, square = beta1 * mean + (1 - beta1) * grad, beta2 * square + (1 - beta2) * grad * grad
    _flat(tensors[2]).copy_(mean)
    _flat(tensors[3]).copy_(square)
    if corrects:
        mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
    update = mean / (square.sqrt() + eps)
    return weights - rate * (update + decay * weights if is_decoupled else update)


def _adam(
    grads: list[Tensor],
    params: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    *numbers: float,
) -> None:
    for row in zip(grads, params, means, squares, strict=True):
        _flat(row[1]).copy_(_step(row, *numbers))


def _adam_capturable(*args: list[Tensor] | Tensor | float) -> None:
    lists: Lists = [each for each in args if isinstance(each, list)]
    overflow, *numbers = (float(each) for each in args if not isinstance(each, list))
    if overflow == 1:
        return
    for grad, param, mean, square, master in zip(*lists, strict=True):
        weights = _step((grad, master, mean, square), *numbers)
        grad.mul_(numbers[-1])
        _flat(master).copy_(weights)
        _flat(param).copy_(weights)


def _scale(sources: list[Tensor], targets: list[Tensor], overflow: Tensor, scale: float) -> None:
    for source, target in zip(sources, targets, strict=True):
        overflow.masked_fill_(~source.isfinite().all(), 1)
        _flat(target).copy_(_flat(source).float() * scale)


def install() -> None:
    state = "Tensor(a!)[] params, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs"
    rates = "float beta1, float beta2, float eps"
    modes = "float is_decoupled, float corrects_bias, float weight_decay"
    define(
        f"_foreach_adam_(Tensor[] grads, {state}, float lr, {rates}, float step, {modes}, "
        "float grad_scale) -> ()",
        _adam,
    )
    define(
        f"_foreach_adam_capturable_(Tensor(d!)[] grads, {state}, Tensor(e!)[] masters, "
        f"Tensor overflow, Tensor lr, {rates}, Tensor step, {modes}, Tensor grad_scale) -> ()",
        _adam_capturable,
    )
    define(
        "_foreach_scale_(Tensor[] sources, Tensor(a!)[] targets, Tensor(b!) overflow, "
        "float scale) -> ()",
        _scale,
    )
