"""Sharding keeps every value, and collectives agree with one process."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import harness
from harness import reference
from harness import strategies as hs

# The world of one gives a runner with a single GPU something to run.
pytestmark = [pytest.mark.ranks(2, 3, 4), pytest.mark.ranks(1, device="cuda")]

DTYPES = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int32])
REDUCE_OPS = st.sampled_from(["SUM", "MAX", "MIN"])


def draw_mesh(world, data):
    return world.mesh(*data.draw(hs.mesh_shapes(world.size)))


def one_per_rank(world, data, *, lists=False):
    """The inputs of all ranks, so that each rank can compute the reference by itself."""
    tensor = hs.tensors(data.draw(hs.shapes(min_dims=0)), dtype=data.draw(DTYPES))
    for _ in range(1 + lists):
        tensor = st.lists(tensor, min_size=world.size, max_size=world.size)
    return data.draw(tensor)


def own(world, tensor):
    return tensor.to(world.device, copy=True)


def expected_shard(full, mesh, placements):
    for mesh_dim, placement in enumerate(placements):
        if isinstance(placement, Shard):
            length = full.shape[placement.dim]
            width = -(-length // mesh.size(mesh_dim))
            start = min(length, width * mesh.get_local_rank(mesh_dim))
            full = full.narrow(placement.dim, start, min(width, length - start))
    return full


@given(full=hs.tensors(dtype=DTYPES), data=st.data())
def test_shard_then_gather_is_a_round_trip(world, full, data):
    mesh = draw_mesh(world, data)
    placements = data.draw(hs.placements(full.ndim, mesh_ndim=mesh.ndim))
    sharded = distribute_tensor(own(world, full), mesh, placements)
    harness.assert_matches(
        sharded.to_local(), expected_shard(full, mesh, placements), rtol=0, atol=0
    )
    harness.assert_matches(sharded, full, rtol=0, atol=0)


@given(full=hs.tensors(), data=st.data())
def test_redistribute_there_and_back(world, full, data):
    mesh = draw_mesh(world, data)
    layouts = hs.placements(full.ndim, mesh_ndim=mesh.ndim)
    first, second = data.draw(layouts), data.draw(layouts)
    there = distribute_tensor(own(world, full), mesh, first).redistribute(placements=second)
    back = there.redistribute(placements=first)
    harness.assert_matches(there.to_local(), expected_shard(full, mesh, second), rtol=0, atol=0)
    harness.assert_matches(back.to_local(), expected_shard(full, mesh, first), rtol=0, atol=0)


@given(data=st.data())
def test_partial_values_sum_into_any_placement(world, data):
    terms = one_per_rank(world, data)
    placements = data.draw(hs.placements(terms[0].ndim))
    partial = DTensor.from_local(own(world, terms[world.rank]), world.mesh(), [Partial()])
    harness.assert_matches(partial.redistribute(placements=placements), sum(terms), rtol=0, atol=0)


@given(op=REDUCE_OPS, data=st.data())
def test_all_reduce(world, op, data):
    inputs = one_per_rank(world, data)
    tensor = own(world, inputs[world.rank])
    dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
    harness.assert_matches(tensor, reference.all_reduce(inputs, op)[world.rank], rtol=0, atol=0)


@given(data=st.data())
def test_broadcast(world, data):
    inputs = one_per_rank(world, data)
    src = data.draw(st.integers(0, world.size - 1))
    tensor = own(world, inputs[world.rank])
    dist.broadcast(tensor, src)
    harness.assert_matches(tensor, reference.broadcast(inputs, src)[world.rank], rtol=0, atol=0)


@given(data=st.data())
def test_all_gather(world, data):
    inputs = one_per_rank(world, data)
    tensor = own(world, inputs[world.rank])
    outputs = [torch.empty_like(tensor) for _ in range(world.size)]
    dist.all_gather(outputs, tensor)
    harness.assert_matches(outputs, reference.all_gather(inputs)[world.rank], rtol=0, atol=0)


@given(op=REDUCE_OPS, data=st.data())
def test_reduce_scatter(world, op, data):
    inputs = one_per_rank(world, data, lists=True)
    pieces = [own(world, piece) for piece in inputs[world.rank]]
    output = torch.empty_like(pieces[0])
    dist.reduce_scatter(output, pieces, getattr(dist.ReduceOp, op))
    harness.assert_matches(output, reference.reduce_scatter(inputs, op)[world.rank], rtol=0, atol=0)


@given(data=st.data())
def test_all_to_all_with_uneven_splits(world, data):
    row = st.lists(st.integers(0, 3), min_size=world.size, max_size=world.size)
    splits = data.draw(st.lists(row, min_size=world.size, max_size=world.size))
    inputs = [data.draw(hs.tensors((sum(sent), 2))) for sent in splits]
    received = [sent[world.rank] for sent in splits]
    output = torch.empty(sum(received), 2, device=world.device)
    dist.all_to_all_single(output, own(world, inputs[world.rank]), received, splits[world.rank])
    expected = reference.all_to_all_single(inputs, splits)[world.rank]
    harness.assert_matches(output, expected, rtol=0, atol=0)


@given(data=st.data())
def test_all_to_all_of_lists(world, data):
    if world.backend == "gloo" and torch.__version__ < "2.12":
        pytest.skip("gloo has no all_to_all in this torch")
    inputs = one_per_rank(world, data, lists=True)
    pieces = [own(world, piece) for piece in inputs[world.rank]]
    outputs = [torch.empty_like(piece) for piece in pieces]
    dist.all_to_all(outputs, pieces)
    harness.assert_matches(outputs, reference.all_to_all(inputs)[world.rank], rtol=0, atol=0)
