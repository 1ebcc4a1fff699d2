"""Relating a rank's output and loss, from its share of the batch, to those of the whole batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checks.training.recording import StepRecord
from harness.checks.walk import tensors_of


class Share(NamedTuple):
    """The slices of the batch that one rank got."""

    dim: int
    total: int
    indices: tuple[int, ...] | None  # None if it got the whole batch

    def select(self, whole: Tensor, local: torch.Size) -> Tensor | None:
        """This rank's part of an output, or None for one that sums the batch up."""
        if self.indices is None:
            return whole
        dims = [
            d for d in (self.dim, *range(whole.ndim)) if whole.shape[d : d + 1] == (self.total,)
        ]
        for dim in dims:
            part = whole.index_select(
                dim, torch.tensor(self.indices, dtype=torch.int64, device="cpu")
            )
            if part.shape == local:
                return part
        if whole.ndim and len(whole) % self.total == 0 and whole.shape != local:  # flattened rows
            rows = whole.reshape(self.total, -1, *whole.shape[1:])
            return rows[list(self.indices)].flatten(0, 1)
        return whole if whole.shape != local else None


WHOLE = Share(0, 0, None)


def share_of(batch: object, local: object) -> Share | None:
    """Found by value, so that it serves any split along one dimension. None for other splits."""
    wholes, parts = tensors_of(batch), tensors_of(local)
    if [t.ndim for t in wholes] != [t.ndim for t in parts]:
        return None
    pairs = [(w, p) for w, p in zip(wholes, parts, strict=True) if w.shape != p.shape]
    if not pairs:
        is_same = all(map(torch.equal, wholes, parts))
        return WHOLE if is_same else None
    cuts = {
        (d, w.shape[d], p.shape[d])
        for w, p in pairs
        for d in range(w.ndim)
        if w.shape[d] != p.shape[d]
    }
    if len(cuts) > 1:
        return None
    ((dim, total, count),) = cuts
    ours, theirs = ([_slices(t, dim) for t in side] for side in zip(*pairs, strict=True))
    places = {row: index for index, row in enumerate(zip(*ours, strict=True))}
    indices = tuple(places.get(row, -1) for row in zip(*theirs, strict=True))
    return None if -1 in indices or len(indices) != count else Share(dim, total, indices)


def combined_losses(losses: Sequence[Tensor], shares: Sequence[Share | None]) -> list[Tensor]:
    """What the loss of the whole batch could be: it may be a mean over its rows or a sum."""
    stacked = torch.stack([loss.double() for loss in losses])
    sizes = [len(share.indices) if share and share.indices is not None else 0 for share in shares]
    if all(share and share.indices is None for share in shares):
        return [stacked.mean()]
    if not all(sizes):
        return [stacked.mean(), stacked.sum()]
    weights, total = torch.tensor(sizes, device="cpu"), next(filter(None, shares)).total
    return [(stacked * weights).sum() / sum(sizes), stacked.sum() * total / sum(sizes)]


def is_loss_reduced(records: Sequence[StepRecord]) -> bool:
    """Whether ranks with different data report one loss. In a single step that may be chance."""
    holders = [record for record in records if record.loss is not None]
    losses = {float(record.loss) for record in holders if record.loss is not None}
    batches = {tuple(b"".join(_slices(t[None], 0)) for t in tensors_of(r.batch)) for r in holders}
    return len(losses) == 1 < len(batches)


def _slices(tensor: Tensor, dim: int) -> list[bytes]:
    rows = tensor.detach().to_dense().movedim(dim, 0).contiguous()
    return [row.reshape(-1).view(torch.uint8).numpy().tobytes() for row in rows]
