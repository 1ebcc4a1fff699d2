"""The driver's part of ``verify=True``: recompute a collective and compare what the ranks got."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness import reference
from harness._compat.pytree import tree_map_only
from harness._util.text import name_ranks
from harness.collectives.calls import SEND, Call
from harness.collectives.comparison import wrong_elements
from harness.collectives.in_driver import reports
from harness.collectives.messages import CallTensors
from harness.errors import CollectiveHazard

Tensors = list[Tensor]


def check(heard: Sequence[tuple[int, CallTensors]], allowed: Sequence[str]) -> Exception | None:
    """Recompute one call, and return an error if a rank's result is wrong.

    ``heard`` has each side of one call, with its rank. A rank that sends to itself has two.
    """
    call = heard[0][1].call
    if call.is_point_to_point:
        heard = sorted(heard, key=lambda side: side[1].call.name != SEND)
    else:
        heard = sorted(heard, key=lambda side: call.ranks.index(side[0]))
    ranks, sides = [rank for rank, _ in heard], [told.call for _, told in heard]
    calls = dict(zip(ranks, sides, strict=True))
    inputs, outputs, factors = zip(*(told.tensors.open() for _, told in heard), strict=True)
    if call.op == "premul_sum" and None in factors:  # the ranks have warned of that
        return None
    if call.op in ("min", "max") and any(t.isnan().any() for each in inputs for t in each):
        if "nan-min-max" in allowed:
            return None
        return reports.at_first_line(_nan_hazard(call), calls)

    if call.op and inputs[0][0].is_complex():  # backends reduce these as pairs of reals
        inputs, outputs = tree_map_only(Tensor, torch.view_as_real, (inputs, outputs))
    if call.op in ("sum", "avg", "product", "premul_sum") and inputs[0][0].is_floating_point():
        exact = [[tensor.double() for tensor in each] for each in inputs]
        if call.op == "premul_sum":  # each rank has a factor of its own
            exact = [[t * own for t in each] for each, own in zip(exact, factors, strict=True)]
            sides = [side._replace(op="sum") for side in sides]
        expected = _recompute(sides, exact)
        magnitudes = _recompute(sides, [[tensor.abs() for tensor in each] for each in exact])
    else:
        expected, magnitudes = _recompute(sides, inputs), [None] * len(ranks)
    problems = {}
    for rank, got, wanted, scales in zip(ranks, outputs, expected, magnitudes, strict=True):
        for index, pair in enumerate(zip(got, wanted or (), strict=False)):
            if problem := _difference(*pair, scales and scales[index], sides[0]):
                problems[rank] = (calls[rank].describe(), reports.where(calls[rank]), problem)
                break
    if not problems:
        return None
    error = AssertionError(
        f"{call.name} gave {name_ranks(problems)} other values than harness.reference computes "
        f"from the ranks' inputs:\n{reports.table(('call', 'at', 'result'), problems)}\n"
        "Either a buffer was changed while the call was in flight, or the backend is wrong."
    )
    return reports.at_first_line(error, calls)


def _recompute(calls: Sequence[Call], inputs: Sequence[Tensors]) -> list[Any]:
    """Each member's outputs, flat, in the op's order; None where they are unspecified."""
    call = calls[0]
    flat = [[tensor.flatten() for tensor in each] for each in inputs]
    root = call.root or 0
    if call.is_point_to_point:
        return [None, flat[0]]
    if call.name == "scatter":
        return [[piece] for piece in reference.scatter(flat, root)]
    if call.name == "reduce_scatter":
        return [[total] for total in reference.reduce_scatter(flat, call.op)]
    if call.name == "all_to_all":
        return reference.all_to_all(flat)
    # The rest take one tensor a rank, or several if coalesced.
    by_tensor = [_recompute_one(calls, list(column)) for column in zip(*flat, strict=True)]
    by_rank: list[Any] = [list(results) for results in zip(*by_tensor, strict=True)]
    if call.name in ("all_gather", "gather"):  # outputs are listed by sender, then by tensor
        return [
            lists[0] and [t for row in zip(*lists, strict=True) for t in row] for lists in by_rank
        ]
    return [each if isinstance(each[0], Tensor) else None for each in by_rank]


def _recompute_one(calls: Sequence[Call], inputs: Tensors) -> Any:
    call = calls[0]
    if call.name == "all_to_all_single":
        return reference.all_to_all_single(inputs, [each.sent or () for each in calls])
    options = [*([] if call.root is None else [call.root]), *([call.op] if call.op else [])]
    return getattr(reference, call.name)(inputs, *options)


def _difference(got: Tensor, wanted: Tensor, magnitude: Tensor | None, call: Call) -> str | None:
    got = got.flatten()
    if got.numel() != wanted.numel():
        return f"{got.numel()} elements, expected {wanted.numel()}"
    if got.dtype is torch.bool:  # how gloo stores a sum of bools is the hazard check's to report
        got = got.view(torch.uint8).bool()
    wrong = wrong_elements(got, wanted, call.op, len(call.ranks), magnitude)
    if not wrong.any():
        return None
    first = int(wrong.nonzero()[0])
    return (
        f"{int(wrong.sum())} of {got.numel()} differ; "
        f"element {first} is {got[first].item()}, expected {wanted[first].item()}"
    )


def _nan_hazard(call: Call) -> CollectiveHazard:
    return CollectiveHazard(
        f"{call.name} at {reports.where(call)} takes the {call.op} of a NaN, which NCCL drops, and "
        "gloo keeps or not depending on the rank that holds it. Reduce x.isnan() by itself, or "
        "use a sum. "
        "To allow it, pass allow_hazards=['nan-min-max']."
    )
