"""Each rank's local piece of a sharded tensor, and assembling the whole tensor from the pieces.

The whole is put together from the local values and what their placements claim, without torch's
own gathering, so that a piece which is not what it claims cannot hide.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from harness import reference
from harness._compat.functional import waited
from harness._compat.sharded import ShardedTensor, ShardMetadata, local_tensor

Region = tuple[slice, ...]


class BadSharding(AssertionError):
    """The pieces do not fit together into one tensor."""


@dataclasses.dataclass(frozen=True)
class Piece:
    """A copy of one rank's shard or replica, and its place in the whole. It can be pickled."""

    rank: int
    values: Tensor  # a copy, on the CPU
    device: str  # where the original is
    shape: tuple[int, ...]  # of the whole
    region: Region
    is_flat: bool = False  # the region is one slice of the flattened whole
    # Under Partial, the pieces of one term tile the whole, and the terms reduce to its value.
    term: tuple[int, ...] = ()
    op: str = "sum"

    def within(self, whole: Tensor) -> Tensor:
        return (whole.view(-1) if self.is_flat else whole)[self.region]


class Whole(NamedTuple):
    """A full tensor, assembled from the pieces of all ranks."""

    value: Tensor  # where replicas differ, the lowest rank's
    differing_replicas: Mapping[int, Tensor] = {}  # by rank: the whole, as that rank has it
    pieces: Sequence[Piece] = ()
    term_sizes: Tensor | None = None  # from term_sizes_of, in the training checks alone


def region_of(
    shape: Sequence[int],
    placements: Sequence[Placement],
    mesh_shape: Sequence[int],
    coordinate: Sequence[int],
) -> Region:
    """The part of a tensor that ``Shard`` placements give to one place in the mesh."""
    bounds = [(0, size) for size in shape]
    for placement, parts, index in zip(placements, mesh_shape, coordinate, strict=True):
        if isinstance(placement, Shard):
            start, end = bounds[placement.dim]
            width = math.ceil((end - start) / parts)
            first = start + width * index
            bounds[placement.dim] = min(end, first), min(end, first + width)
    return tuple(slice(*each) for each in bounds)


def has_plain_placements(tensor: DTensor) -> bool:
    ops = {each.reduce_op for each in tensor.placements if isinstance(each, Partial)}
    return len(ops) < 2 and all(type(p) in (Shard, Replicate, Partial) for p in tensor.placements)


def pieces_of(tensor: Tensor) -> list[Piece]:
    """This rank's pieces. It communicates only for placements that torch keeps private."""
    if isinstance(tensor, ShardedTensor):
        return [
            _piece(shard.tensor, tensor.size(), box(shard.metadata))
            for shard in tensor.local_shards()
        ]
    if not isinstance(tensor, DTensor):
        return [_piece(tensor, tensor.shape, (slice(None),) * tensor.ndim)]
    mesh, local = tensor.device_mesh, local_tensor(tensor)
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    if not has_plain_placements(tensor):
        (whole,) = pieces_of(gathered(tensor))
        return [dataclasses.replace(whole, device=str(local.device))]
    region = region_of(tensor.shape, tensor.placements, mesh.shape, coordinate)
    partial = {i: p for i, p in enumerate(tensor.placements) if isinstance(p, Partial)}
    return [
        dataclasses.replace(
            _piece(local, tensor.shape, region),
            term=tuple(coordinate[dim] for dim in partial),
            op=next((each.reduce_op for each in partial.values()), "sum"),
        )
    ]


def gathered(tensor: Tensor) -> Tensor:
    """Gather a DTensor, which may be offloaded, by torch's own collectives on its mesh."""
    plain = tensor.detach()
    if isinstance(plain, DTensor):
        if local_tensor(plain).device.type != plain.device_mesh.device_type:
            plain = plain.to(plain.device_mesh.device_type)
        assert isinstance(plain, DTensor)
        return plain.full_tensor()
    return plain


def flat_piece(values: Tensor, shape: Sequence[int], start: int) -> Piece:
    piece = _piece(values.reshape(-1), shape, (slice(start, start + values.numel()),))
    return dataclasses.replace(piece, is_flat=True)


def box(metadata: ShardMetadata) -> Region:
    """The region that a ShardedTensor's ``ShardMetadata`` declares."""
    extents = zip(metadata.shard_offsets, metadata.shard_sizes, strict=True)
    return tuple(slice(offset, offset + size) for offset, size in extents)


def readable(tensor: Tensor) -> Tensor:
    """Return the tensor detached, and waited for if it is a functional collective's result."""
    if tensor.is_meta:
        raise AssertionError("a tensor on the meta device has no values to compare.")
    return waited(tensor).detach()


def _piece(local: Tensor, shape: Sequence[int], region: Region) -> Piece:
    dense = readable(local).to_dense()
    values = dense.to("cpu", copy=True, memory_format=torch.contiguous_format)
    rank = dist.get_rank() if dist.is_initialized() else 0
    return Piece(rank, values, str(local.device), tuple(shape), region)


def assemble(pieces: Sequence[Piece]) -> Whole:
    """Raises ``BadSharding`` unless the pieces, which are in rank order, cover the whole."""
    first = pieces[0]
    for piece in pieces:
        if (piece.shape, piece.values.dtype) != (first.shape, first.values.dtype):
            raise BadSharding(
                f"rank {first.rank} has it as {first.values.dtype} of shape {first.shape}, but "
                f"rank {piece.rank} as {piece.values.dtype} of shape {piece.shape}"
            )
    if all(map(_is_replica, pieces)):  # as under DDP, where nothing needs to be copied
        differing = {
            p.rank: p.values for p in pieces[1:] if not is_identical(first.values, p.values)
        }
        return Whole(first.values, differing, pieces)
    value, differing_ranks = _combine(pieces)
    # Pieces that come first win, so this is the whole as that rank has it.
    differing_replicas = {
        rank: _combine(sorted(pieces, key=lambda piece: piece.rank != rank))[0]
        for rank in differing_ranks
    }
    return Whole(value, differing_replicas, pieces)


def term_sizes_of(pieces: Sequence[Piece]) -> Tensor | None:
    """Return the sum of the magnitudes of Partial terms, which rounding goes by.

    It is None unless the pieces add up such terms.
    """
    is_sum = pieces[0].op in ("sum", "avg") and len({piece.term for piece in pieces}) > 1
    if not (is_sum and pieces[0].values.is_floating_point()):
        return None
    return _combine([dataclasses.replace(each, values=each.values.abs()) for each in pieces])[0]


def _is_replica(piece: Piece) -> bool:
    is_whole = piece.values.shape == piece.shape == piece.within(piece.values).shape
    return is_whole and not piece.term


def _combine(pieces: Sequence[Piece]) -> tuple[Tensor, list[int]]:
    shape, dtype = pieces[0].shape, pieces[0].values.dtype
    terms, differing_ranks = [], []
    for term in sorted({piece.term for piece in pieces}):
        own = [piece for piece in pieces if piece.term == term]
        whole = torch.zeros(shape, dtype=dtype, device="cpu")
        covered = torch.zeros(shape, dtype=torch.bool, device="cpu")
        for piece in own:
            if (claimed := piece.within(whole).shape) != piece.values.shape:
                if not (claimed.numel() or piece.values.numel()):
                    continue  # torch has more than one shape for a shard that holds nothing
                raise BadSharding(
                    f"rank {piece.rank} holds a shard of shape {tuple(piece.values.shape)}, but "
                    f"its placement claims {tuple(claimed)} of {shape}"
                )
            taken = piece.within(covered)
            piece.within(whole).copy_(piece.within(whole).where(taken, piece.values))
            taken.fill_(True)
        if not covered.all():
            raise BadSharding(
                f"no rank holds element {(~covered).nonzero()[0].tolist()} of {shape}"
            )
        differing_ranks += [p.rank for p in own if not is_identical(p.within(whole), p.values)]
        terms.append(whole)
    if len(terms) == 1:
        return terms[0], differing_ranks
    wide = functools.partial(Tensor.to, dtype=torch.promote_types(dtype, torch.float32))
    exact = [*map(wide, terms)] if dtype.is_floating_point else terms
    return reference.reduce(exact, 0, pieces[0].op)[0].to(dtype), differing_ranks  # type: ignore[union-attr]


def is_identical(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two tensors are equal, taking NaN to equal NaN."""
    if not ours.numel() or torch.equal(ours, theirs):
        return True
    return bool(((ours == theirs) | (ours.isnan() & theirs.isnan())).all())
