"""The calls of one communicator take effect in their order, with no wait between them."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import reference

BUFFERS, SHARD = 3, 1024
RANKS = 3
ROOTED = ("reduce", "broadcast")
NAMES = (*ROOTED, "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "batch", "message")
calls = st.tuples(
    st.sampled_from(NAMES),
    st.permutations(range(BUFFERS)).map(lambda order: order[:2]),
    st.integers(0, RANKS - 1),
    st.sampled_from([True, True, False]),
)


def first_buffers(rank):
    values = torch.arange(BUFFERS * RANKS * SHARD) % 97 * (rank + 1) + rank
    return values.reshape(BUFFERS, RANKS * SHARD)


def issue(rank, name, source, target, root, is_async):
    shard = slice(root * SHARD, (root + 1) * SHARD)
    after, before = (rank + 1) % RANKS, (rank - 1) % RANKS
    if name in ROOTED:
        return [getattr(dist, name)(target, root, async_op=is_async)]
    if name == "all_reduce":
        return [dist.all_reduce(target, async_op=is_async)]
    if name == "reduce_scatter":
        return [torch_function("reduce_scatter")(target[shard], source, async_op=is_async)]
    if name == "all_gather":
        return [torch_function("all_gather")(target, source[shard], async_op=is_async)]
    if name == "all_to_all":
        return [dist.all_to_all_single(target, source, async_op=is_async)]
    if name == "batch":
        ops = [dist.P2POp(dist.irecv, target, before), dist.P2POp(dist.isend, source, after)]
        return dist.batch_isend_irecv(ops)
    if rank == root:
        return [dist.isend(source, after)]
    return [dist.irecv(target, root)] if before == root else []


def torch_function(name):
    older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{name}_single", None) or getattr(dist, older[name])


def expect(name, sources, targets, root):
    """Write into ``targets`` what the call leaves there on each rank."""
    shard = slice(root * SHARD, (root + 1) * SHARD)
    if name == "reduce":
        targets, results = [targets[root]], [reference.reduce(targets, root)[root]]
    elif name == "broadcast":
        results = reference.broadcast(targets, root)
    elif name == "all_reduce":
        results = reference.all_reduce(targets)
    elif name == "reduce_scatter":
        targets, results = [t[shard] for t in targets], reference.reduce_scatter_tensor(sources)
    elif name == "all_gather":
        results = reference.all_gather_into_tensor([each[shard] for each in sources])
    elif name == "all_to_all":
        results = reference.all_to_all_single(sources)
    elif name == "batch":
        results = [sources[rank - 1] for rank in range(RANKS)]
    else:
        targets, results = [targets[(root + 1) % RANKS]], [sources[root]]
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


def check_chain(world, chain):
    expected = [first_buffers(rank) for rank in range(RANKS)]
    for name, (source, target), root, _ in chain:
        expect(name, [own[source] for own in expected], [own[target] for own in expected], root)
    buffers, works = first_buffers(world.rank).to(world.device), []
    for name, (source, target), root, is_async in chain:
        works += issue(world.rank, name, buffers[source], buffers[target], root, is_async)
    for work in filter(None, reversed(works)):
        work.wait()
    assert buffers.cpu().equal(expected[world.rank])


@pytest.mark.ranks(RANKS, device=["simcuda", "cuda"])
@given(chain=st.lists(calls, min_size=2, max_size=8))
def test_a_chain_of_calls_over_shared_buffers(world, chain):
    check_chain(world, chain)


@pytest.mark.ranks(RANKS, device=["simcuda", "cuda"], verify=True)
@given(chain=st.lists(calls, min_size=2, max_size=8))
def test_recomputing_such_a_chain_blames_nobody(world, chain):
    check_chain(world, chain)


@pytest.mark.ranks(RANKS, device=["simcuda", "cuda"], verify=False)
@given(chain=st.lists(calls, min_size=2, max_size=8))
def test_such_a_chain_needs_none_of_the_checks(world, chain):
    check_chain(world, chain)


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_a_call_that_must_come_later_does_not_block_the_host(world):
    x = torch.ones(2, device=world.device)
    dist.all_reduce(x)
    if world.rank:
        world.gather(None)
    works = [dist.all_reduce(x, async_op=True) for _ in range(3)]
    if not world.rank:
        world.gather(None)
    works[-1].wait()
    assert x.tolist() == [16, 16]


@pytest.mark.ranks(3, device="simcuda", verify=False)
def test_without_checks_a_message_has_come_once_a_later_one_has(world):
    late, early = (torch.full((2,), float(world.rank), device=world.device) for _ in range(2))
    if world.rank == 0:
        dist.irecv(late, 1)
        dist.recv(early, 2)
    elif world.rank == 2:
        dist.send(early, 0)
    world.gather(None)  # which gloo lets rank 0 reach, where NCCL would hold its stream
    if world.rank == 1:
        dist.send(late, 0)
    assert late.tolist() == [world.rank or 1] * 2


def test_a_deadlock_behind_a_deferred_call_is_proved():
    def only_one_rank(world):
        x = torch.ones(2, device=world.device)
        if world.rank == 0:
            dist.irecv(x, 1)
            dist.all_reduce(x)

    with pytest.raises(harness.Deadlock):
        harness.run(only_one_rank, device="simcuda", timeout=60)
