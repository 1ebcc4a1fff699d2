"""torch's pipeline schedules keep NCCL's order, with eager communicators and lazy ones."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import harness

# Each schedule's stages on one rank, given the rank and the number of ranks.
SINGLE, LOOP, V = (
    lambda rank, size: [rank],
    lambda rank, size: [rank, rank + size],
    lambda rank, size: [rank, 2 * size - 1 - rank],
)
SCHEDULES = {
    "GPipe": SINGLE,
    "1F1B": SINGLE,
    "LoopedBFS": LOOP,
    "Interleaved1F1B": LOOP,
    "InterleavedZeroBubble": LOOP,
    "ZBVZeroBubble": V,
    "DualPipeV": V,
}


def train(world, name):
    indexes = SCHEDULES[name](world.rank, world.size)
    count = len(indexes) * world.size
    stages = [
        pipelining.PipelineStage(nn.Linear(2, 2, device=world.device), index, count, world.device)
        for index in indexes
    ]
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if len(stages) > 1 else stages[0], 2 * world.size, loss_fn=nn.functional.mse_loss
    )
    batch = torch.ones(2 * world.size, 2, device=world.device)
    for _ in range(2):
        schedule.step(*[batch] * (0 in indexes), target=batch if count - 1 in indexes else None)
    assert all(stage.submod.weight.grad is not None for stage in stages)


def train_lazily(world, name):
    torch.cuda.set_device(world.device)
    dist.init_process_group("nccl")
    train(world, name)


SIZES = [2, pytest.param(4, marks=pytest.mark.thorough)]


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("size", SIZES)
def test_with_a_device_id(name, size):
    harness.run(lambda world: train(world, name), world_size=size, device="simcuda")


@pytest.mark.thorough
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("size", [2, 4])
def test_without_a_device_id(name, size):
    harness.run(lambda w: train_lazily(w, name), world_size=size, device="simcuda", init=False)


def test_1f1b_needs_its_batches():
    def without_batches(world):
        def one_by_one(ops, desc=None):
            return [op.op(op.tensor, op.peer) for op in ops]

        with mock.patch.object(pipelining.schedules, "_batch_p2p", one_by_one):
            train(world, "1F1B")

    with pytest.raises(harness.Deadlock, match="batch_isend_irecv"):
        harness.run(without_batches, device="simcuda")
