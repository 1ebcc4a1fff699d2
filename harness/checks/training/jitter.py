"""Random errors of the size of a rounding, to see how far rounding can move a result."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from harness._compat.pytree import tree_map_only
from harness.checks.differences import is_inexact

_MOST_DRAWS = 65537  # for one tensor, since drawing is slow. A prime, so that no two rows match.


class Jitter:
    """Gives tensors a random relative error. Rounding in another order does the same to them."""

    def __init__(self, error: float, seed: int) -> None:
        self._error = error
        self._generator = torch.Generator().manual_seed(seed)

    def perturbed(self, tensor: Tensor, error: float = 0, sizes: Tensor | None = None) -> Tensor:
        """Add random errors to ``tensor``, relative to ``sizes`` or else to its own elements."""
        if tensor is None or not is_inexact(tensor) or tensor.layout is not torch.strided:
            return tensor
        count = tensor.numel()
        draws = torch.rand(min(count, _MOST_DRAWS), generator=self._generator, device="cpu")
        errors = ((draws * 2 - 1) * (error or self._error)).to(tensor.device)
        if count > _MOST_DRAWS:
            errors = errors.repeat(count // _MOST_DRAWS + 1)[:count]
        finite = (tensor.detach() if sizes is None else sizes.to(tensor.device)).nan_to_num(0, 0, 0)
        return torch.addcmul(tensor, finite, errors.view(tensor.shape)).to(tensor.dtype)

    def of_layer(self, output: object) -> object:
        """Perturbs a layer's output, and the gradient that comes back to it."""

        def perturb(tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                self._round_sums_anew(tensor)
                tensor = self.perturbed(tensor)
                tensor.register_hook(self.perturbed)
            return tensor

        # Not walk.copy_with: an object in the output, such as a cache, must stay the same one.
        return tree_map_only(Tensor, perturb, output)

    def _round_sums_anew(self, output: Tensor) -> None:
        """Runs the backward of the op that made ``output`` on a multiple of its gradient.

        A long sum of like terms, as for a convolution's bias behind a pooling, rounds the same way
        at every term. Small errors in the terms do not change that, but other digits do.
        """
        node = output.grad_fn
        # Half precision sums in float32, and a user's own backward need not be linear.
        if node is None or output.itemsize < 4 or isinstance(node, BackwardCFunction):
            return
        factor = 0.5 + float(torch.rand((), generator=self._generator, device="cpu")) / 2
        node.register_prehook(lambda gradients: _times(gradients, factor))
        node.register_hook(lambda gradients, _: _times(gradients, 1 / factor))


def _times(gradients: Sequence[Tensor | None], factor: float) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else each * factor for each in gradients)
