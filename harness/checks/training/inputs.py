"""The gradients of a batch's tensors, which a model passes on to whatever comes before it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checks import differences, walk
from harness.checks.pieces import Whole

_Way = Callable[[Tensor, Sequence[float]], Tensor]  # to combine the ranks' values, by portion
_LOSS_AGREEMENT = 0.05  # it only has to tell a mean from a sum


class InputGradient(NamedTuple):
    """What one rank's backward pass gave to one tensor of the batch."""

    values: Tensor | None  # in the shape of the whole batch, with zeros outside the rank's share
    portion: float  # of the batch, that the rank got


class RankLoss(NamedTuple):
    """The sum of the losses that one rank ran backward from."""

    value: float
    portion: float  # as in InputGradient


def differentiable(batch: object) -> dict[str, Tensor]:
    """The tensors of a batch that require a gradient, named as ``input[0]``."""
    found = walk.tensor_leaves(batch)
    return {f"input{leaf.path}": leaf.value for leaf in found if leaf.value.requires_grad}


def whole_batch_gradients(
    whole: object, share: object, used: Sequence[Tensor]
) -> dict[str, InputGradient]:
    """The gradients of ``used``, the step's copies of the tensors in ``share``, as of ``whole``.

    Autograd takes them back through the split, so any split will do. An input that the split
    itself has detached is left out.
    """
    if not (sources := differentiable(whole)):
        return {}
    parts = walk.tensors_of(share)
    # By the copy, so that a tensor which the batch holds twice counts once.
    pairs = {copy: part for copy, part in zip(used, parts, strict=True) if part.requires_grad}
    if not pairs:
        return {}
    local = [
        torch.zeros_like(part) if copy.grad is None else copy.grad.to_dense().to(part.device)
        for copy, part in pairs.items()
    ]
    gradients = torch.autograd.grad(
        [*pairs.values()], [*sources.values()], local, retain_graph=True, allow_unused=True
    )
    portion = _portion(walk.tensors_of(whole), parts)
    return {
        name: InputGradient(gradient.clone() if gradient.any() else None, portion)
        for name, gradient in zip(sources, gradients, strict=True)
        if gradient is not None
    }


def _portion(wholes: Sequence[Tensor], parts: Sequence[Tensor]) -> float:
    if len(wholes) != len(parts):
        return sum(map(Tensor.numel, parts)) / sum(map(Tensor.numel, wholes))
    pairs = zip(wholes, parts, strict=True)
    return min((part.numel() / whole.numel() for whole, part in pairs if whole.numel()), default=1)


def combined(
    by_rank: Mapping[int, InputGradient],
    expected: Tensor,
    losses: Sequence[RankLoss],
    expected_loss: float | None,
    is_staged: bool,
) -> tuple[Whole, bool]:
    """The gradient of the whole batch, from the ranks', and whether its scale is sure.

    They must combine in a way that also turns ``losses`` into ``expected_loss``. If none does, the
    way that comes nearest to ``expected`` is taken, and that is not sure.
    """
    zeros = torch.zeros_like(expected)
    values = {rank: zeros if own.values is None else own.values for rank, own in by_rank.items()}
    stacked = torch.stack([differences.widen(each) for each in values.values()])
    portions = [own.portion for own in by_rank.values()]
    others: dict[int, Tensor] = {}
    ways: list[_Way]
    if min(portions) < 1:
        ways = [_mean_by_rows, _mean, _sum_by_rows]
    elif ((stacked != 0).sum(0) <= 1).all() and sum(bool(each.any()) for each in stacked) > 1:
        ways = [_mean, _sum]  # the step, or the model, split the batch by itself
    else:  # replicas, each of which must have the whole gradient
        first, *_ = values.values()
        others = {rank: own for rank, own in values.items() if not own.equal(first)}
        if not is_staged:
            return Whole(first, others), True
        ways = [_first]
    counts = {way: _count(way, losses, expected_loss, is_staged) for way in ways}
    if not (is_sure := any(counts.values())):
        counts = {
            w: _nearest_count(w(stacked, portions), expected) if is_staged else 1 for w in ways
        }
    candidates = [(way(stacked, portions) / n, n) for way, n in counts.items() if n]
    nearest, count = min(candidates, key=lambda each: differences.largest(each[0] - expected))
    return Whole(nearest.to(expected.dtype), {r: own / count for r, own in others.items()}), is_sure


def _count(way: _Way, losses: Sequence[RankLoss], expected: float | None, is_staged: bool) -> int:
    """How many times ``way`` makes the expected loss of the ranks', or 0 if it does not make it.

    A pipeline runs backward from each micro-batch's loss, and afterwards divides only the
    parameters' gradients by their number.
    """
    if not (losses and expected):
        return 0
    values = torch.tensor([each.value for each in losses], dtype=torch.float64, device="cpu")
    ratio = float(way(values, [each.portion for each in losses])) / expected
    count = round(ratio) if is_staged and math.isfinite(ratio) else 1
    return max(count, 0) if math.isclose(ratio, count, rel_tol=_LOSS_AGREEMENT) else 0


def _nearest_count(gradient: Tensor, expected: Tensor) -> int:
    ours, theirs = (float(differences.magnitudes(each).sum()) for each in (gradient, expected))
    return max(1, round(ours / theirs)) if theirs else 1


def _first(stacked: Tensor, portions: Sequence[float]) -> Tensor:
    return stacked[0]


def _sum(stacked: Tensor, portions: Sequence[float]) -> Tensor:
    return stacked.sum(0)


def _mean(stacked: Tensor, portions: Sequence[float]) -> Tensor:
    return stacked.mean(0)


def _sum_by_rows(stacked: Tensor, portions: Sequence[float]) -> Tensor:
    """Add up the ranks' values, counting each row once. Several ranks may have the same rows."""
    return stacked.sum(0) / sum(portions)


def _mean_by_rows(stacked: Tensor, portions: Sequence[float]) -> Tensor:
    return stacked.movedim(0, -1) @ stacked.new_tensor(portions) / sum(portions)
