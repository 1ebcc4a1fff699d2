"""Seeing the losses that a step runs backward from, and scaling their gradients."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

__tracebackhide__ = True


@contextlib.contextmanager
def watching(factor: float, is_needed: bool) -> Iterator[list[Tensor]]:
    """Yields a list that receives those losses. Their gradients are multiplied by ``factor``.

    A loss is what backward is given no gradient for. A pipeline's earlier stages have none.
    """
    losses: list[Tensor] = []
    original, is_inside = torch.autograd.backward, False

    def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        nonlocal is_inside
        roots = list(tensors) if isinstance(tensors, Sequence) else [tensors]
        given = grad_tensors if isinstance(grad_tensors, Sequence) else [grad_tensors] * len(roots)
        with contextlib.ExitStack() as hooks:
            for root, gradient in () if is_inside else zip(roots, given, strict=False):
                if gradient is None and isinstance(root, Tensor) and root.requires_grad:
                    losses.append(root.detach().clone())
                    hooks.enter_context(root.register_hook(lambda seed: seed * factor))
            was_inside, is_inside = is_inside, True  # a function mode calls it a second time
            try:
                original(tensors, grad_tensors, *args, **kwargs)
            finally:
                is_inside = was_inside

    if factor == 1 and not is_needed:
        yield losses
        return
    vars(torch.autograd)["backward"] = backward
    try:
        yield losses
    finally:
        vars(torch.autograd)["backward"] = original


def total(losses: Sequence[Tensor]) -> float | None:
    """Add up this rank's losses, without communicating. None if it has none."""
    return sum(float(each.item()) for each in losses) if losses else None
