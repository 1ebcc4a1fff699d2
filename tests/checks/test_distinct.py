"""``assert_distinct`` finds the ranks that hold the same values."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import harness

pytestmark = pytest.mark.ranks(4, device="cpu")


@pytest.mark.ranks(2, device=["cpu", "simcuda"])
def test_shards_and_masks_drawn_under_one_seed(world):
    def draw(seed):
        torch.manual_seed(seed)
        shard = nn.Linear(4, 3, device=world.device).weight
        return shard, nn.functional.dropout(torch.ones(64, device=world.device)).bool()

    for tensor in draw(world.rank):
        harness.assert_distinct(tensor)
    for tensor in draw(0):
        with pytest.raises(AssertionError, match="ranks 0-1 are identical"):
            harness.assert_distinct(tensor)


def test_each_set_of_identical_ranks_is_named(world):
    with pytest.raises(AssertionError, match="ranks 0, 2 are identical\n  ranks 1, 3 are"):
        harness.assert_distinct(torch.tensor(world.rank % 2))


def test_a_group_or_a_mesh(world):
    mesh = world.mesh(2, 2, names=("dp", "tp"))
    shard = distribute_tensor(torch.arange(4.0), mesh, [Replicate(), Shard(0)])
    harness.assert_distinct(shard, mesh["tp"])
    with pytest.raises(AssertionError, match=f"ranks {world.rank % 2}, {world.rank % 2 + 2} are"):
        harness.assert_distinct(shard, group=mesh["dp"].get_group())
    with pytest.raises(ValueError, match="one dimension"):
        harness.assert_distinct(shard, mesh)


def test_it_compares_values_and_not_bits(world):
    same = [
        torch.tensor([0.0, torch.nan, 1]),
        torch.tensor([-0.0, -torch.nan, 1]),
        torch.tensor([0.0, torch.nan, 1]).bfloat16(),
        torch.tensor([0.0, 5, torch.nan, 5, 1])[::2],
    ]
    with pytest.raises(AssertionError, match="ranks 0-3 are identical"):
        harness.assert_distinct(same[world.rank])
    harness.assert_distinct(torch.tensor([7, 2**60 + world.rank]))
    harness.assert_distinct(torch.tensor([1 + world.rank * 1j]))


def test_empty_shards_and_bad_input(world):
    harness.assert_distinct(distribute_tensor(torch.arange(2.0), world.mesh(), [Shard(0)]))
    with pytest.raises(AssertionError, match="compared nothing"):
        harness.assert_distinct(torch.ones(0))
    with pytest.raises(TypeError, match="rank 2 passed a NoneType"):
        harness.assert_distinct(None if world.rank == 2 else torch.rand(3))
