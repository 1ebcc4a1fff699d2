"""Relating a rank's output and loss, from its share of the batch, to those of the whole batch."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from harness.checks.differences import is_inexact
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
_IGNORED_LABEL = -100  # cross_entropy's default


class ShareInfo(NamedTuple):
    """What rank 0 needs to know of another rank's part of the batch."""

    share: Share | None
    digest: bytes
    token_counts: tuple[int, ...]  # by each of the ways in which a loss may count them


NO_INFO = ShareInfo(None, b"", ())


def info_of(batch: object, local: object) -> ShareInfo:
    tensors = tensors_of(local)
    digest = hashlib.sha256(b"".join(_slices(tensor[None], 0)[0] for tensor in tensors)).digest()
    return ShareInfo(share_of(batch, local), digest, tuple(_token_counts(tensors)))


def _token_counts(tensors: Sequence[Tensor]) -> Iterator[int]:
    """Yield the ways to count a batch's tokens.

    They are the labels that are not ignored, or a mask's ones, with and without each row's first.
    """
    for tensor in tensors:
        dense = tensor.detach().to_dense()
        for part in (dense, dense[..., 1:]) if dense.ndim > 1 else (dense,):
            yield int(part.count_nonzero())
            if not is_inexact(part):
                yield int((part.long() != _IGNORED_LABEL).sum())


def share_of(batch: object, local: object) -> Share | None:
    """Find which slices of ``batch`` are in ``local``.

    It goes by value, so it serves any split along one dimension, and returns None for other splits.
    """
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


def losses_by_tokens(losses: Sequence[Tensor], share_infos: Sequence[ShareInfo]) -> list[Tensor]:
    """What it could be if each rank's loss is a mean over its own tokens, of unequal number."""
    stacked = torch.stack([loss.double() for loss in losses])
    ways = zip(*(share_info.token_counts for share_info in share_infos), strict=False)
    weights = [torch.tensor(counts, device="cpu") for counts in ways if len(set(counts)) > 1]
    # The mean over no token is NaN.
    return [(stacked * each).where(each > 0, 0).sum() / each.sum() for each in weights]


def is_loss_reduced(losses: Sequence[Tensor], share_infos: Sequence[ShareInfo]) -> bool:
    """Whether ranks with different data report one loss. In a single step that may be chance."""
    return len({*map(float, losses)}) == 1 < len({share_info.digest for share_info in share_infos})


def _slices(tensor: Tensor, dim: int) -> list[bytes]:
    rows = tensor.detach().to_dense().movedim(dim, 0).contiguous()
    return [row.reshape(-1).view(torch.uint8).numpy().tobytes() for row in rows]
