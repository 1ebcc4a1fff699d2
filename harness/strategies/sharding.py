"""Strategies for the ways in which ranks and tensors are divided."""

import itertools
from collections.abc import Sequence

import torch
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from harness._compat.sharded import ChunkShardingSpec, EnumerableShardingSpec, ShardMetadata
from harness.samples.collective_call import Shape
from harness.samples.spaces import choose_subgroup
from harness.strategies.arguments import check_bounds, check_count, device_type

Spec = ChunkShardingSpec | EnumerableShardingSpec


def placements(
    ndim: int, *, mesh_ndim: int = 1, partial: bool = False
) -> st.SearchStrategy[list[Placement]]:
    """One placement for each mesh dimension, for a tensor of ``ndim`` dimensions.

    They are ``Replicate`` and ``Shard``, which ``distribute_tensor`` takes, and with
    ``partial=True`` also ``Partial``.
    """
    check_count("ndim", ndim, 0)
    check_count("mesh_ndim", mesh_ndim, 1)
    choices = [Replicate(), *map(Shard, range(ndim)), *([Partial()] if partial else [])]
    return st.lists(st.sampled_from(choices), min_size=mesh_ndim, max_size=mesh_ndim)


def mesh_shapes(
    world_size: int, *, min_dims: int = 1, max_dims: int = 2
) -> st.SearchStrategy[Shape]:
    """Shapes for ``world.mesh``: every way to factor ``world_size``, extents of 1 included."""
    check_count("world_size", world_size, 1)
    check_bounds("dims", min_dims, max_dims, lowest=1)
    return st.sampled_from(
        [shape for dims in range(min_dims, max_dims + 1) for shape in _factorings(world_size, dims)]
    )


def _factorings(size: int, dims: int) -> list[Shape]:
    if dims == 1:
        return [(size,)]
    divisors = (n for n in range(1, size + 1) if size % n == 0)
    return [(first, *rest) for first in divisors for rest in _factorings(size // first, dims - 1)]


def splits(total: int, parts: int, *, min_size: int = 0) -> st.SearchStrategy[list[int]]:
    """``parts`` sizes that add up to ``total``, uneven ones and zeros included."""
    check_count("total", total, 0)
    check_count("parts", parts, 1)
    check_count("min_size", min_size, 0)
    if (spare := total - parts * min_size) < 0:
        raise InvalidArgument(f"{parts} parts of at least {min_size} do not fit in total={total}.")

    def sizes(cuts: list[int]) -> list[int]:
        return [min_size + b - a for a, b in itertools.pairwise([0, *sorted(cuts), spare])]

    return st.lists(st.integers(0, spare), min_size=parts - 1, max_size=parts - 1).map(sizes)


def subgroups(world_size: int, *, min_size: int = 1) -> st.SearchStrategy[list[int]]:
    """Ranks for ``world.group`` or ``new_group``, often without rank 0. The simplest is all."""
    check_count("world_size", world_size, 1)
    check_count("min_size", min_size, 1)
    if min_size > world_size:
        raise InvalidArgument(f"min_size={min_size} is more than world_size={world_size}.")
    return _subgroups(world_size, min_size)


@st.composite
def _subgroups(draw: st.DrawFn, world_size: int, min_size: int) -> list[int]:
    if min_size == world_size or not draw(st.integers(0, 3)):
        return list(range(world_size))
    return list(choose_subgroup(lambda among: draw(st.sampled_from(among)), world_size, min_size))


def sharding_specs(
    shape: Sequence[int], world_size: int, *, device: torch.device | str = "cpu"
) -> st.SearchStrategy[Spec]:
    """Chunk and enumerable specs for a ShardedTensor, each shard on its rank's kind of ``device``.

    Ranks come in any order, and may hold several shards or none.
    """
    check_count("world_size", world_size, 1)
    if not shape or not all(type(size) is int and size > 0 for size in shape):
        raise InvalidArgument(f"shape={shape!r} must have at least one size, and none below 1.")
    name = device_type(device)
    places = [
        f"rank:{r}/cpu" if name == "cpu" else f"rank:{r}/{name}:{r}" for r in range(world_size)
    ]
    return _sharding_specs(tuple(shape), places)


@st.composite
def _sharding_specs(draw: st.DrawFn, shape: Shape, places: list[str]) -> Spec:
    if not draw(st.booleans()):
        dim = draw(st.integers(0, len(shape) - 1))
        return ChunkShardingSpec(dim, list(draw(st.permutations(places))))
    spans = []
    for size in shape:
        sizes = draw(splits(size, draw(st.integers(1, min(size, 3))), min_size=1))
        spans.append(list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)))
    return EnumerableShardingSpec(
        [
            ShardMetadata(
                [offset for offset, _ in cell],
                [size for _, size in cell],
                draw(st.sampled_from(places)),
            )
            for cell in itertools.product(*spans)
        ]
    )
