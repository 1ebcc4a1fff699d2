"""Noticing that a step clips its gradients, which hides a factor that they share.

Steps clip with torch's functions, by hand, or deep inside an engine, so there is no one moment
before clipping at which to look. But all of them leave small gradients alone. So if the reference's
step changes its gradients after backward, the check trains again with gradients that small.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from harness._compat.autograd import prepend_hook
from harness.checks.differences import largest

_MARGIN = 8  # the second run has other weights, and so other gradients


class Clipping(NamedTuple):
    """What the reference's steps have done to their gradients between backward and the update."""

    factors: Mapping[tuple[int, str], float] = {}  # by step and parameter, of those that changed
    first_sizes: Mapping[str, float] = {}  # of each parameter's first gradient, as it was applied

    def then(self, later: "Clipping") -> "Clipping":
        return Clipping(
            {**self.factors, **later.factors}, {**later.first_sizes, **self.first_sizes}
        )

    def shrinkage(self) -> float:
        """A factor that takes the gradients below the threshold. A power of 2 rounds nothing."""
        return 2.0 ** math.floor(math.log2(min(1, *self.factors.values()) / _MARGIN))

    def beyond(self, shrunk: "Clipping") -> "Clipping":
        """Leave out what the steps do to small gradients too, such as dividing by a token count.

        That hides nothing, and shrinking by it as well could make float16 underflow.
        """
        factors = {}
        for key, factor in self.factors.items():
            if not math.isclose(factor, always := shrunk.factors.get(key, 1), rel_tol=1e-4):
                factors[key] = factor / min(always, 1)
        return self._replace(factors=factors)

    def is_escaped_by(self, shrunk: "Clipping") -> bool:
        """Whether the gradients reached the optimizer smaller, as they do unless it normalizes."""
        names = self.first_sizes.keys() & shrunk.first_sizes.keys()
        ours, theirs = (sum(each.first_sizes[name] for name in names) for each in (self, shrunk))
        return theirs < ours / 2


class ClippingWatcher:
    """Compares the size of each gradient after backward with that at the update, in one step."""

    def __init__(self, names: Mapping[Tensor, str], step: int, loss_scale: float) -> None:
        self._names, self._step, self._loss_scale = names, step, loss_scale
        self._after_backward: dict[str, float] = {}
        self._factors: dict[tuple[int, str], float] = {}
        self._sizes: dict[str, float] = {}

    @property
    def found(self) -> Clipping:
        return Clipping(self._factors, self._sizes)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for parameter in self._names:
                if parameter.requires_grad:  # the model's own hooks may clip
                    note = functools.partial(self._note, parameter)
                    hooks.enter_context(prepend_hook(parameter, note))
            yield

    def applied(self, gradients: Mapping[str, Tensor]) -> None:
        for name, gradient in gradients.items():
            if (before := self._after_backward.pop(name, 0)) and (size := largest(gradient)):
                # A fused optimizer gets its gradients with the loss scale still in them.
                factor = size / before * self._loss_scale
                if size != before and not math.isclose(factor, 1, rel_tol=1e-6):
                    key = self._step, name
                    self._factors[key] = min(factor, self._factors.get(key, factor))
                self._sizes.setdefault(name, size)

    def _note(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            earlier = 0 if parameter.grad is None else parameter.grad.detach().to_dense()
            total = gradient.detach().to_dense() + earlier
            self._after_backward[self._names[parameter]] = largest(total)
