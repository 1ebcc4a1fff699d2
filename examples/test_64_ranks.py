"""The layout of a 64-GPU job on one machine: 4 replicas, each sharded 4 ways and split 4 ways.

It takes minutes, so it runs only with: pytest --thorough examples/test_64_ranks.py
"""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import harness


def make_model():
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))


def mesh(world):
    return world.mesh(4, 4, 4, names=("replica", "shard", "tensor"))


def parallelize(model, world):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model.to(world.device), mesh(world)["tensor"], plan)
    return fully_shard(model, mesh=mesh(world)["replica", "shard"])


def split(batch, world):
    replica, shard, _ = mesh(world).get_coordinate()
    return batch.chunk(4)[replica].chunk(4)[shard]


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.ranks(64, device="simcuda", timeout=600)
def test_hybrid_sharding_with_tensor_parallelism_trains_like_one_process(world):
    harness.check_training(
        world,
        make_model,
        parallelize,
        torch.randn(32, 16),
        loss=lambda output: output.square().mean(),
        # Each rank plans each DTensor op once, and on three dimensions a foreach op takes seconds.
        optimizer=functools.partial(torch.optim.SGD, lr=0.1, foreach=False),
        split_batch=split,
    )
