"""Sharded tensors keep their device through ops, redistribution and collectives."""

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

import harness
from harness import strategies as hs

pytestmark = [
    pytest.mark.ranks(2, 4, device=["cpu", "simcuda", "cuda"]),
    pytest.mark.ranks(1, device="cuda"),  # for a runner with a single GPU
]

OPS = {
    "add": lambda x: x + x,
    "scale": lambda x: x * 2,
    "relu": torch.relu,
    "clone": torch.clone,
    "cast": lambda x: x.double(),
    "transpose": lambda x: x.transpose(0, -1),
    "sum": lambda x: x.sum(0),
    "zeros_like": torch.zeros_like,
    "new_ones": lambda x: x.new_ones(3),
    "where": lambda x: torch.where(x > 0, x, -x),
}


def draw_sharded(world, data, full):
    mesh = world.mesh(*data.draw(hs.mesh_shapes(world.size)))
    placements = data.draw(hs.placements(full.ndim, mesh_ndim=mesh.ndim))
    return distribute_tensor(full.to(world.device), mesh, placements)


@given(full=hs.tensors(), name=st.sampled_from(list(OPS)), data=st.data())
def test_ops_keep_the_device(world, full, name, data):
    out = OPS[name](draw_sharded(world, data, full))
    harness.assert_on_device(out, world.device)
    harness.assert_matches(out, OPS[name](full))


@given(full=hs.tensors(), data=st.data())
def test_redistribution_keeps_the_device(world, full, data):
    sharded = draw_sharded(world, data, full)
    placements = data.draw(hs.placements(full.ndim, mesh_ndim=sharded.device_mesh.ndim))
    moved = sharded.redistribute(placements=placements)
    harness.assert_on_device([moved, moved.to_local(), moved.full_tensor()], world.device)


@given(full=hs.tensors(), data=st.data())
def test_gradients_land_beside_their_shards(world, full, data):
    sharded = draw_sharded(world, data, full).requires_grad_()
    (sharded * sharded).sum().backward()
    harness.assert_on_device(sharded.grad, world.device)
    harness.assert_matches(sharded.grad, 2 * full)


@given(row=hs.tensors(hs.shapes(min_side=1)))
def test_functional_collectives_keep_the_device(world, row):
    mesh = world.mesh()
    local = row.to(world.device)
    rows = torch.stack([local] * world.size)
    outputs = [
        funcol.all_reduce(local, "sum", mesh),
        funcol.broadcast(local, 0, mesh),
        funcol.all_to_all_single(rows, None, None, mesh),
    ]
    harness.assert_on_device(outputs, world.device)
    harness.assert_matches(outputs, [row * world.size, row, torch.stack([row] * world.size)])


@given(full=hs.tensors(), data=st.data())
def test_sharding_and_gathering_touch_no_other_device(world, full, data):
    with harness.watch_devices(world.device):
        sharded = draw_sharded(world, data, full)
        gathered = (sharded * 2).full_tensor()
    harness.assert_matches(gathered, full * 2)


@given(width=st.integers(1, 5), batch=st.integers(1, 3))
def test_a_fully_sharded_step_keeps_model_and_optimizer_on_the_device(world, width, batch):
    model = nn.Sequential(nn.Linear(width, 3), nn.LayerNorm(3))
    fully_shard(model, mesh=world.mesh())
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(batch, width, device=world.device)).sum().backward()
    optimizer.step()
    harness.assert_on_device([model, optimizer, model.state_dict()], world.device)
