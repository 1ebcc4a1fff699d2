"""world.collectives(). Users store its text, so these snapshots must never be edited."""

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness


@pytest.mark.ranks(4)
def test_a_step_of_fsdp2(world):
    mesh = world.mesh(2, 2, names=("replicate", "shard"))
    model = fully_shard(nn.Linear(4, 2), mesh=mesh, reshard_after_forward=True)
    with world.collectives() as log:
        model(torch.ones(1, 4, device=world.device)).relu().sum().backward()
    assert log.counts == {"all_gather": 2, "reduce_scatter": 1, "all_reduce": 1}
    assert log.bytes == 20 + 20 + 40 + 20
    assert log[0].ranks == ((0, 1) if world.rank < 2 else (2, 3))
    assert str(log).startswith("all_gather float32[5] ranks=2 bytes=20\n")


@pytest.mark.ranks(2, verify=False)
@pytest.mark.ranks(3)
def test_the_text_format(world):
    pair = dist.new_group([0, 1])
    if world.rank == 2:
        return
    x = torch.ones(2, 3, device=world.device)
    dist.barrier(pair)
    with world.collectives() as log:
        dist.all_reduce(x, dist.ReduceOp.MAX, pair)
        with world.collectives() as inner:
            dist.broadcast(x[0, 0].long(), 1, pair)
        dist.scatter(x, [x.clone(), x.clone()] if world.rank else None, 1, pair)
        dist.all_to_all_single(torch.empty_like(x), x, group=pair)
        dist.barrier(pair)
    dist.barrier(pair)
    assert len(inner) == 1
    assert_expected_inline(
        str(log),
        """\
all_reduce max float32[2, 3] ranks=2 bytes=24
broadcast int64[] root=1 ranks=2 bytes=8
scatter float32[2, 3] root=1 ranks=2 bytes=24
all_to_all float32[2, 3] ranks=2 bytes=24
barrier ranks=2 bytes=0
""",
    )


def test_the_text_of_point_to_point_calls():
    def exchange(world):
        with world.collectives() as log:
            (dist.recv if world.rank else dist.send)(torch.ones(1), 1 - world.rank)
        return str(log)

    assert harness.run(exchange) == [
        "send float32[1] peer=1 ranks=2 bytes=4\n",
        "recv float32[1] peer=0 ranks=2 bytes=4\n",
    ]
