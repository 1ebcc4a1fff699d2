"""How far rounding alone may take one element from the reference. docs/parity.md says why."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checks import differences
from harness.checks.training.chunks import chunks

# Noise excuses at most this times the square root of eps: 0.4% in float32. A model can be that
# sensitive only where it is not continuous, as at a tie between experts.
_CEILING = 12


class Moves(NamedTuple):
    """How far a tensor has moved in the noisy runs so far."""

    largest: Tensor  # of each element
    typical: float  # the root mean square over all of them


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The error that each element of ``expected`` may have. The default allows none."""

    expected: Tensor
    relative: float = 0
    absolute: float = 0
    moves: Moves | None = None
    ceiling: float = 0  # of what the moves excuse
    is_met: bool = False  # find has seen that it covers its versions

    def covers(self, *versions: Tensor) -> bool:
        moves = [self.moves.largest] if self.moves else []
        for version in versions:
            for actual, expected, *moved in chunks(version, self.expected, *moves):
                if actual.dtype == expected.dtype and actual.equal(expected):
                    continue
                if self.relative:  # most pass here, without float64 and the cases of NaN
                    wanted = expected.to(torch.promote_types(expected.dtype, torch.float32))
                    errors = (actual.to(wanted.dtype) - wanted).abs()
                    if not len(errors) or (errors - self._allowed(wanted.abs(), *moved)).max() <= 0:
                        continue
                allowed = self._allowed(differences.magnitudes(expected), *moved)
                if differences.differing(actual, expected, allowed).any():
                    return False
        return True

    def of_each_element(self) -> Tensor:
        sizes = differences.magnitudes(self.expected)
        return self._allowed(sizes, self.moves.largest if self.moves else None)

    def _allowed(self, sizes: Tensor, moved: Tensor | None = None) -> Tensor:
        allowed = sizes.mul_(self.relative).add_(self.absolute)
        if moved is None or self.moves is None:
            return allowed
        return allowed.add_((1.5 * moved + 3 * self.moves.typical).clamp_(max=self.ceiling))


def find(
    versions: Collection[Tensor],
    expected: Tensor,
    dtype: torch.dtype,
    *,
    before: Tensor | None,
    noise: Iterable[Moves],
    related: Collection[Tensor],
    has_own_gradient: bool = False,
    is_gradient: bool = False,
) -> Tolerance:
    """Find a tolerance: a few roundings, and the noise of as many runs as cover all ``versions``.

    ``before`` is a parameter's earlier value. ``related`` give a scale to a gradient that is zero
    in theory, and so all noise. The reference ``has_own_gradient`` where an engine hides one,
    and where it is a sum of Partial terms, which the two sides add up in different orders.
    """
    if all(each.dtype == expected.dtype and each.equal(expected) for each in versions):
        return Tolerance(expected, is_met=True)
    info, rounding = torch.finfo(dtype), differences.rounding_error(dtype)
    if before is None:
        # A part that is zero in theory, like the keys' third of a fused attention bias, cancels far
        # better in a finer reference. Its remains must not make outliers of all true values.
        is_finer = is_gradient and torch.finfo(expected.dtype).eps < info.eps
        least = differences.rounding_error(expected.dtype) * differences.largest(expected)
        usual = usual_size(expected, expected, outlier_bound(expected, least if is_finer else 0))
        tolerance = Tolerance(expected, 2 * rounding, 2 * rounding * (usual + 4 * info.tiny))
    else:  # a parameter rounds once, unlike its update
        update = differences.largest(expected - before)
        tolerance = Tolerance(expected, 2 * info.eps, 4 * rounding * update)
    if tolerance.covers(*versions):
        return dataclasses.replace(tolerance, is_met=True)
    scale = max([differences.largest(expected), *(differences.largest(p) / 20 for p in related)])
    # Adam takes a full step, in either direction, on a gradient that is all noise.
    ceiling = math.inf if has_own_gradient else _CEILING * math.sqrt(info.eps) * scale
    for moves in noise:
        tolerance = dataclasses.replace(tolerance, moves=moves, ceiling=ceiling)
        if tolerance.covers(*versions):
            return dataclasses.replace(tolerance, is_met=True)
    return tolerance


def outlier_bound(tensor: Tensor, least: float = 0) -> float:
    """As ``differences.outlier_bound``, from a sample, of the elements above ``least``."""
    sample = differences.sample(tensor)
    if sample is not tensor and sample.count_nonzero() < 1000:
        sample = differences.sample(tensor[tensor != 0])
    return differences.outlier_bound(sample[sample.abs() > least] if least else sample)


def usual_size(values: Tensor, expected: Tensor, bound: float) -> float:
    """The root mean square of ``values``, less those where ``expected`` is above ``bound``."""
    squares, count = 0.0, 0
    for part, sizes in chunks(values, expected):
        if differences.largest(sizes) > bound:
            part = part[differences.magnitudes(sizes) <= bound]
        wide = differences.widen(part)
        if not math.isfinite(own := float(torch.vdot(wide, wide).real)):
            own = float(differences.magnitudes(part).square().sum())
        squares, count = squares + own, count + len(part)
    return math.sqrt(squares / count) if count else 0.0
