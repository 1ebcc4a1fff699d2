"""Is a gradient too large or too small as a whole?

Rounding errors point every way, and mostly cancel in the factor that best fits a gradient to the
reference's. A wrong divisor does not. So that factor shows errors that hide in every single
element's tolerance, and it says how small an error a run could have caught.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checks import differences
from harness.checks.training.chunks import chunks


class Fit(NamedTuple):
    """A tensor as ``(1 + error) * expected``, plus a rest that is orthogonal to ``expected``."""

    error: float
    rest: float  # its norm, relative to that of expected
    elements: float  # how many of expected's share its norm. One that dwarfs the others makes it 1.


def fit(actual: Tensor, expected: Tensor) -> Fit | None:
    """Fit ``actual`` to a multiple of ``expected``.

    None if that is all zeros, or either not finite.
    """
    own = cross = apart = fourth = 0.0
    for parts in chunks(actual, expected):
        ours, theirs = (_real(differences.widen(part)) for part in parts)
        ours -= theirs
        own += float(theirs @ theirs)
        cross += float(ours @ theirs)
        apart += float(ours @ ours)
        fourth += float(theirs.square_() @ theirs)
    if not (own and fourth and math.isfinite(own + apart + fourth)):
        return None
    error = cross / own
    return Fit(error, math.sqrt(max(0, apart / own - error * error)), own / fourth * own)


def biased_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Return ``tensor`` as rounded to ``dtype``, if that changes its scale. Otherwise None.

    Equal elements round the same way, so the errors of a tensor that is filled with 0.3 do not
    cancel as those of a random one do.
    """
    if not (tensor.is_floating_point() and tensor.layout is torch.strided):
        return None
    rounded = tensor.to(dtype).to(tensor.dtype)
    if (found := fit(rounded, tensor)) is None:
        return None
    by_chance = 3 * found.rest / math.sqrt(found.elements)
    return rounded if by_chance < abs(found.error) <= torch.finfo(dtype).eps else None


def runs_needed(dtype: torch.dtype) -> int:
    """Return how many noisy runs measure the noise in a scale.

    In float32, jitter is so much larger than true rounding that a rough measure will do.
    """
    return 16 if _is_half(dtype) else 4


def floor(dtype: torch.dtype) -> float:
    """Return the error in scale that is always allowed.

    It covers a few factors that all elements share, such as a mean's 1/n, and the bias of long
    sums.
    """
    return torch.finfo(dtype).eps if _is_half(dtype) else 8 * differences.rounding_error(dtype)


def tolerance(found: Fit, noisy: Sequence[Fit], dtype: torch.dtype) -> float:
    """The largest ``found.error`` that rounding explains. ``noisy`` are the noisy runs' fits."""
    if not noisy:
        return math.inf
    noise = 3 * _root_mean_square([each.error for each in noisy])
    rest = max(found.rest, torch.finfo(dtype).eps / 4)
    if _is_half(dtype) and found.elements >= 3 and all(0 < each.rest < 0.25 for each in noisy):
        # The noisy runs overstate the noise, most of all where a ReLU flips. They still show how
        # much of it lies along the gradient, and the rest shows how much this run really had.
        noise = min(noise, 4 * rest * _root_mean_square([e.error / e.rest for e in noisy]))
    # What the noisy runs lack, such as underflow, leaves a rest too.
    unforeseen = found.rest * (min(2, 4 / math.sqrt(found.elements)) + found.rest)
    if _is_half(dtype):  # the floor is a worst case, which independent noise rarely adds to in full
        return math.hypot(floor(dtype), max(noise, unforeseen))
    return floor(dtype) + max(noise, unforeseen)


def beyond_bias(error: float, bias: float) -> float:
    """Return how far ``error`` lies outside the range from 0 to ``bias``.

    The sharded run may cast all, some or none of the tensors that cause the bias.
    """
    return max(0, error - max(0, bias), min(0, bias) - error)


def smallest_caught(found: Fit, noisy: Sequence[Fit], dtype: torch.dtype, bias: float) -> float:
    """The relative error, up or down, from which this gradient would have been out of tolerance."""
    # Scaling the gradient would round each element once more.
    once = torch.finfo(dtype).eps / 4
    scaled = found._replace(rest=math.hypot(found.rest, once))
    # Some of that never averages out: a shift of a few ulps rounds like mantissas the same way.
    lost = once * (0.5 + 1.5 / math.sqrt(found.elements))
    to_far_end = max(abs(found.error), abs(found.error - bias))
    needed = tolerance(scaled, noisy, dtype) + to_far_end + lost
    return needed / (1 + found.error) if found.error > -1 else math.inf


def _is_half(dtype: torch.dtype) -> bool:
    return differences.rounding_error(dtype) == torch.finfo(dtype).eps


def _root_mean_square(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor
