"""The gradients of a batch's tensors, which a model passes on to whatever comes before it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checks import differences, walk
from harness.checks.pieces import Whole


class InputGradient(NamedTuple):
    """What one rank's backward pass gave to one tensor of the batch."""

    values: Tensor | None  # in the shape of the whole batch, with zeros outside the rank's share
    portion: float  # of the batch, that the rank got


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
    by_rank: Mapping[int, InputGradient], expected: Tensor, is_mean: bool | None, is_staged: bool
) -> Whole:
    """The gradient of the whole batch, from the ranks'. Their losses combine in the same way.

    ``is_mean`` says whether those average or add up, and None that either may be so.
    """
    zeros = torch.zeros_like(expected)
    values = {rank: zeros if own.values is None else own.values for rank, own in by_rank.items()}
    stacked = torch.stack([differences.widen(each) for each in values.values()])
    portions = [own.portion for own in by_rank.values()]
    mean = sum(each * size for each, size in zip(stacked, portions, strict=True)) / sum(portions)
    assert isinstance(mean, Tensor)
    if min(portions) < 1:
        total = stacked.sum(0) / sum(portions)
        candidates = {True: [mean], False: [total], None: [mean, total]}[is_mean]
    elif ((stacked != 0).sum(0) <= 1).all() and sum(bool(each.any()) for each in stacked) > 1:
        candidates = [mean, stacked.sum(0)]  # the step, or the model, split the batch by itself
    else:  # replicas, each of which must have the whole gradient
        first, *_ = values.values()
        count = _micro_batches(first, expected) if is_staged else 1
        others = {rank: own / count for rank, own in values.items() if not own.equal(first)}
        return Whole(first / count, others)
    if is_staged:
        candidates = [each / _micro_batches(each, expected) for each in candidates]
    nearest = min(candidates, key=lambda each: differences.largest(each - expected))
    return Whole(nearest.to(expected.dtype))


def _micro_batches(gradient: Tensor, expected: Tensor) -> int:
    """A pipeline schedule divides only the parameters' gradients by their number, afterwards."""
    ours, theirs = (float(differences.magnitudes(each).sum()) for each in (gradient, expected))
    return max(1, round(ours / theirs)) if theirs else 1
