"""The gradient of a collective, by autograd through its reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness._compat.pytree import tree_leaves, tree_map_only


def gradients(
    collective: Callable[..., Sequence[Any]],
    inputs_by_rank: Sequence[object],
    grad_outputs_by_rank: Sequence[object],
    *args: object,
    **kwargs: object,
) -> list[Any]:
    """Each rank's input gradient, when every rank runs backward from its own output gradient.

    That is the gradient of the sum of the ranks' losses. ``collective`` is a reference, and the
    remaining arguments go to it. An output that is None, ``UNSPECIFIED`` or constant takes no part.
    """
    with torch.enable_grad():
        inputs: list[Any] = tree_map_only(
            Tensor, lambda tensor: tensor.detach().requires_grad_(), list(inputs_by_rank)
        )
        outputs = collective(tree_map_only(Tensor, Tensor.clone, inputs), *args, **kwargs)
        pairs = [
            pair
            for output, gradient in zip(outputs, grad_outputs_by_rank, strict=True)
            if (tensors := [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)])
            for pair in zip(tensors, tree_leaves(gradient), strict=True)
        ]
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        torch.autograd.backward([tensor for tensor, _ in pairs], [grad for _, grad in pairs])
    return list(
        tree_map_only(Tensor, lambda t: torch.zeros_like(t) if t.grad is None else t.grad, inputs)
    )
