"""A sharded mean, checked against one process on real ranks."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given

import harness
from harness import strategies as hs


def sharded_mean(shard):
    total = torch.stack([shard.sum(), shard.new_tensor(shard.numel())])
    dist.all_reduce(total)
    return total[0] / total[1]


@pytest.mark.ranks(2, 3)
@given(full=hs.tensors(hs.shapes(min_side=1)))
def test_mean_of_uneven_shards(world, full):
    shard = full.tensor_split(world.size)[world.rank].to(world.device)
    mean = sharded_mean(shard)
    harness.assert_on_device(mean, world.device)
    harness.assert_matches(mean, full.mean())
