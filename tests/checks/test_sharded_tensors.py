"""Shards tile their tensor exactly, and sit where their placements say."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import harness
from harness import strategies as hs

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore:Please use DTensor")]


def filled(spec, full):
    sharded = sharded_tensor.empty(spec, *full.shape)
    for shard in sharded.local_shards():
        extents = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        shard.tensor.copy_(full[tuple(slice(start, start + size) for start, size in extents)])
    return sharded


@given(full=hs.tensors(hs.shapes(min_side=1)), data=st.data())
def test_chunk_and_enumerable_specs(world, full, data):
    spec = data.draw(hs.sharding_specs(full.shape, world.size, device=world.device.type))
    sharded = filled(spec, full)
    harness.assert_well_sharded(sharded)
    harness.assert_matches(sharded, full, rtol=0, atol=0)


def rows(world):
    places = world.gather(f"rank:{world.rank}/{world.device}")
    return filled(ChunkShardingSpec(0, places), torch.ones(6, 2))


def test_a_shard_of_another_size(world):
    sharded = rows(world)
    if world.rank == 1:
        sharded.local_shards()[0].tensor = torch.ones(1, 2, device=world.device)
    with pytest.raises(AssertionError, match=r"rank 1 holds a shard of shape \(1, 2\)"):
        harness.assert_well_sharded(sharded)


def test_a_missing_shard(world):
    sharded = rows(world)
    if world.rank == 2:
        sharded.local_shards().clear()
    with pytest.raises(AssertionError, match=r"at \[4, 0\] is missing from rank:2"):
        harness.assert_well_sharded(sharded)


def test_overlaps_gaps_and_ranks_that_disagree(world):
    sharded = rows(world)
    last = sharded.metadata().shards_metadata[2]
    last.shard_offsets[0] = 3
    for shard in sharded.local_shards() if world.rank == 2 else ():
        shard.metadata = last
    with pytest.raises(AssertionError, match=r"no rank holds element \[5, 0\]"):
        harness.assert_well_sharded(sharded)
    last.shard_sizes[0] = 3
    for shard in sharded.local_shards() if world.rank == 2 else ():
        shard.tensor = shard.tensor.new_ones(3, 2)
    with pytest.raises(AssertionError, match="its shards overlap"):
        harness.assert_well_sharded(sharded)
    last.shard_sizes[0] += world.rank == 0
    with pytest.raises(AssertionError, match="the ranks disagree on its layout"):
        harness.assert_well_sharded(sharded)


@pytest.mark.ranks(2, device="simcuda")
def test_a_shard_away_from_its_placement(world):
    sharded = rows(world)
    shard = sharded.local_shards()[0]
    shard.tensor = shard.tensor.to("cuda:0")
    with pytest.raises(AssertionError, match="is on rank:1/cuda:0, but declared on rank:1/cuda:1"):
        harness.assert_well_sharded(sharded)


def test_dtensors(world):
    mesh, full = world.mesh(), torch.ones(4, device=world.device)
    harness.assert_well_sharded(distribute_tensor(full, mesh, [Shard(0)]))
    alone = world.mesh(3, 1, names=("copies", "own"))["own"]
    harness.assert_well_sharded(DTensor.from_local(full * world.rank, alone, [Shard(0)]))
    with pytest.raises(AssertionError, match="the replica on ranks 1-2 differs"):
        harness.assert_well_sharded(DTensor.from_local(full * world.rank, mesh, [Replicate()]))
    with pytest.raises(AssertionError, match="the ranks disagree on its layout"):
        harness.assert_well_sharded(DTensor.from_local(full[world.rank :], mesh, [Shard(0)]))
