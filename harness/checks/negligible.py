"""Noticing a comparison that passed only because it had nothing to go by."""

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
    """As in ``[(name, gradient), ...]``, or what ``enumerate`` gives. A mapping has its keys."""
    if isinstance(leaf.value, str):
        return Role.ITEM in leaf.roles
    return type(leaf.value) is int and leaf.path.endswith("][0]")


class Passed(NamedTuple):
    """Two values that were within their tolerance."""

    path: str
    actual: Tensor
    expected: Tensor
    rtol: float
    atol: float
    usual_rtol: float  # of their dtype
    is_chosen: bool  # the caller gave a tolerance


def swallowed(passed: Sequence[Passed]) -> list[Passed]:
    """Those that differ, under a tolerance that is as large as all of the expected value.

    Beside values of ordinary size, a tiny one is taken for rounding noise around zero, unless it
    is off by one factor throughout, which noise never is.
    """
    if all(each.actual.equal(each.expected) for each in passed):  # the usual case, and quick
        return []
    sized = [each for each in passed if differences.largest(each.expected)]
    tiny = [each for each in sized if _is_tiny(each)]
    wrong = [each for each in tiny if _differs(each)]
    return wrong if len(tiny) == len(sized) else [each for each in wrong if _is_multiple(each)]


def _is_tiny(each: Passed) -> bool:
    size = differences.largest(each.expected)
    # A default that lets half the value pass would hide a reduction that averages twice.
    return each.atol + each.rtol * size >= (size if each.is_chosen else size / 2)


def _differs(each: Passed) -> bool:
    error = differences.largest(differences.widen(each.actual) - differences.widen(each.expected))
    return error > max(_AGREEMENT, each.usual_rtol) * differences.largest(each.expected)


def _is_multiple(each: Passed) -> bool:
    actual, expected = map(differences.magnitudes, (each.actual, each.expected))
    if len(torch.unique(expected)) < 4 or not actual.any():  # so few may be in step by chance
        return False
    fitted = expected * (actual.sum() / expected.sum())
    return bool((actual - fitted).abs().max() <= max(_AGREEMENT, each.usual_rtol) * fitted.max())
