"""Noticing a vacuous pass: there were no values, or the tolerance was as large as they are."""

import cmath
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checks import differences
from harness.checks.walk import Leaf, Role, Structure

# Values that differ by less than this share of the largest do agree, however small they are.
_AGREEMENT = 1e-3


def why_nothing(leaves: Collection[Leaf]) -> str:
    """What the leaves are, if none of them is a value, and otherwise an empty string."""
    given = [
        leaf
        for leaf in leaves
        if not isinstance(leaf.value, Structure) and Role.KEY not in leaf.roles
    ]
    present = [leaf for leaf in given if leaf.value is not None]
    if not present:
        return "only None or empty containers"
    if all(map(_may_be_label, present)) and 2 * len(present) <= len(given):
        return "only labels, with None for their values"
    return ""


def _may_be_label(leaf: Leaf) -> bool:
    """Whether the leaf may only name a value, as in ``[(name, gradient), ...]`` or ``enumerate``.

    A mapping has its keys for that.
    """
    if isinstance(leaf.value, str):
        return Role.ITEM in leaf.roles
    return type(leaf.value) is int and leaf.path.endswith("][0]")


class Passed(NamedTuple):
    """Two values that were within their tolerance."""

    path: str
    actual: Tensor | complex
    expected: Tensor | complex
    rtol: float
    atol: float
    usual_rtol: float  # of their dtype
    is_chosen: bool  # the caller gave a tolerance

    @property
    def eps(self) -> float:
        """The eps of their dtype. Most numbers come from a float32 tensor's ``item()``."""
        dtype = getattr(self.expected, "dtype", torch.float32)
        return torch.finfo(dtype if dtype.is_floating_point else torch.float32).eps


class Hidden(NamedTuple):
    """The values that differ, under a tolerance that is as large as all of the expected value."""

    wrong: list[Passed]  # too large to be the rounding noise of the values beside them
    doubtful: list[Passed]  # they may be rounding noise around zero


def hidden_by_tolerance(passed: Sequence[Passed]) -> Hidden:
    """Find the values that passed only because the tolerance was as large as they are.

    Only values of ordinary size show how large noise can be. With none, all are doubtful. Beside
    them, a tolerance that the caller chose says what is noise, unless a value is off by one factor
    throughout, which noise never is.
    """
    sized = [(each, size) for each in passed if (size := largest(each.expected))]
    ordinary = max((size for each, size in sized if not _is_tiny(each, size)), default=0)
    hidden = Hidden([], [])
    for each, size in sized:
        if not (_is_tiny(each, size) and _differs(each, size)):
            continue
        if ordinary and not each.is_chosen and size > each.eps * ordinary:
            hidden.wrong.append(each)
        elif not (ordinary and each.is_chosen) or _is_multiple(each):
            hidden.doubtful.append(each)
    return hidden


def largest(value: Tensor | complex) -> float:
    if isinstance(value, Tensor):
        return differences.largest(_dense(value))
    return math.hypot(value.real, value.imag) if cmath.isfinite(value) else 0.0


def _dense(value: Tensor | complex) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.complex128, device="cpu")
    if value.is_quantized:
        return value.dequantize()
    return value.to_sparse().coalesce().values() if value.layout is not torch.strided else value


def _is_tiny(each: Passed, size: float) -> bool:
    # A default that lets half the value pass would hide a reduction that averages twice.
    return each.atol + each.rtol * size >= (size if each.is_chosen else size / 2)


def _differs(each: Passed, size: float) -> bool:
    actual, expected = (differences.widen(_dense(side)) for side in (each.actual, each.expected))
    return differences.largest(actual - expected) > max(_AGREEMENT, each.usual_rtol) * size


def _is_multiple(each: Passed) -> bool:
    actual, expected = (differences.magnitudes(_dense(s)) for s in (each.actual, each.expected))
    if len(torch.unique(expected)) < 4 or not actual.any():  # so few may be in step by chance
        return False
    fitted = expected * (actual.sum() / expected.sum())
    return bool((actual - fitted).abs().max() <= max(_AGREEMENT, each.usual_rtol) * fitted.max())
