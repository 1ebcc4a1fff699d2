"""What NCCL has and gloo lacks works under both of the simulator's names, and is verified."""

import copy
import datetime
import gc
import math
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import P2POp, ReduceOp, pipelining
from torch.distributed import _functional_collectives as funcol
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import harness

verified = pytest.mark.ranks(3, device="simcuda", verify=True)
gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


WAITS = (
    lambda work: (work.wait(), work.wait()),
    lambda work: work.wait(datetime.timedelta(minutes=1)),
    lambda work: work.get_future().wait(),
    poll,
)


def full(world, length, value, dtype=torch.float32):
    return torch.full((length,), value, dtype=dtype, device=world.device)


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


@verified
def test_uneven_lists(world):
    rank = world.rank
    for wait in WAITS:
        everyone = [full(world, length, -1) for length in range(3)]
        wait(dist.all_gather(everyone, full(world, rank, rank), async_op=True))
        assert lists(everyone) == [[], [1], [2, 2]]

        pieces, own = [full(world, n, n + rank) for n in range(3)], full(world, rank, -1)
        wait(work := dist.reduce_scatter(own, pieces, async_op=True))
        assert own.tolist() == [3 * rank + 3] * rank
        assert [each.device for each in work.get_future().wait()] == [world.device]

        sent = [full(world, rank * peer + 1, 10 * rank + peer, torch.int64) for peer in range(3)]
        received = [torch.empty_like(each) for each in sent]
        wait(dist.all_to_all(received, sent, async_op=True))
        assert lists(received) == [[10 * peer + rank] * (rank * peer + 1) for peer in range(3)]


@verified
@pytest.mark.filterwarnings("ignore::harness.CollectiveWarning")
def test_only_the_number_of_elements_must_agree(world):
    everyone = [torch.empty(shape, device=world.device) for shape in ((2,), (1, 2), (2, 1))]
    dist.all_gather(everyone, torch.full_like(everyone[world.rank], world.rank))
    assert lists(everyone) == [[0, 0], [[1, 1]], [[2], [2]]]


@verified
def test_premul_sum(world):
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        for factor in (0.5 + world.rank, full(world, 1, 0.5 + world.rank, dtype)):
            op, x = dist._make_nccl_premul_sum(factor), full(world, 3, 2, dtype)
            scatter_single(part := full(world, 1, 0, dtype), x, op)
            dist.reduce(rooted := x.clone(), 1, op)
            with dist._coalescing_manager(device=world.device):
                dist.all_reduce(batched := x.clone(), op)
            dist.all_reduce(x, op, async_op=True).get_future().wait()
            assert lists([part, x, batched]) == [[9], [9] * 3, [9] * 3]
            assert rooted.tolist() == [9 if world.rank == 1 else 2] * 3
    with pytest.raises(TypeError, match="PreMulSum Data type"):
        dist.all_reduce(full(world, 1, 1, torch.int32), dist._make_nccl_premul_sum(2.0))
    with pytest.raises(RuntimeError, match="factor type must match"):
        dist.all_reduce(full(world, 1, 1), dist._make_nccl_premul_sum(torch.ones(1)))


@verified
def test_means_truncate_integers_and_do_not_overflow_halves(world):
    for wait in WAITS:
        x = full(world, 3, -2 * (world.rank == 0) - 1, torch.int32)
        wait(scatter_single(own := x.new_empty(1), x, ReduceOp.AVG, async_op=True))
        assert own.tolist() == [-1]
    dist.all_reduce(large := full(world, 1, 49152, torch.float16), ReduceOp.AVG)
    assert large.item() == 49152


@pytest.mark.ranks(3, device="simcuda", verify=True, allow_hazards=["nan-min-max"])
def test_min_and_max_drop_nan(world):
    for op, extreme in ((ReduceOp.MIN, min), (ReduceOp.MAX, max)):
        values = [math.nan if place == world.rank else world.rank for place in range(3)]
        dist.all_reduce(x := torch.tensor([*values, math.nan], device=world.device), op)
        assert x[:3].tolist() == [extreme({0, 1, 2} - {place}) for place in range(3)]
        assert x[3].isnan()


@verified
def test_the_compression_hooks(world):
    for hook, dtype in (
        (default_hooks.bf16_compress_hook, torch.bfloat16),
        (default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook), torch.bfloat16),
        (default_hooks.fp16_compress_hook, torch.float16),
    ):
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False).to(world.device))
        model.register_comm_hook(None, hook)
        model(full(world, 1, 1.00001 * 3 * world.rank)).sum().backward()
        assert model.module.weight.grad.item() == 3, dtype


@verified
def test_coalescing(world):
    for device in (None, world.device):
        for wait in WAITS:
            inputs = [full(world, 1, world.rank, torch.uint8), full(world, 2, world.rank)]
            wholes = [each.new_empty(3 * len(each)) for each in inputs]
            with dist._coalescing_manager(device=device, async_ops=True) as manager:
                for pair in zip(wholes, inputs, strict=True):
                    gather_single(*pair)
            (work,) = manager.works
            wait(work)
            assert lists(wholes) == [[0, 1, 2], [0, 0, 1, 1, 2, 2]]
            with dist._coalescing_manager(device=device):
                for pair in zip(inputs, wholes, strict=True):
                    scatter_single(*pair)
            assert lists(inputs) == [[3 * world.rank], [3 * world.rank] * 2]


@verified
def test_no_call_of_a_batch_blocks_before_its_end(world):
    own, shared, received = (full(world, 2, world.rank) for _ in range(3))
    with dist._coalescing_manager(device=world.device):
        dist.send(own, (world.rank + 1) % 3)
        dist.recv(received, (world.rank - 1) % 3)
        dist.broadcast(shared, 2)
    assert lists([received, shared]) == [[(world.rank - 1) % 3] * 2, [2, 2]]


@verified
def test_a_batch_may_send_to_its_own_rank(world):
    for wait in WAITS:
        received = [full(world, 1 + index // 3, -1) for index in range(6)]
        batch = [P2POp(dist.irecv, each, index % 3) for index, each in enumerate(received)]
        sent = [full(world, 1 + index // 3, 10 * world.rank + index) for index in range(6)]
        batch += [P2POp(dist.isend, each, index % 3) for index, each in enumerate(sent)]
        works = dist.batch_isend_irecv(batch)
        assert len(works) == 1
        for work in works:
            wait(work)
        first = [10 * peer + world.rank for peer in range(3)]
        assert lists(received) == [[n] for n in first] + [[n + 3] * 2 for n in first]


@pytest.mark.ranks(2, device="simcuda")
def test_a_refused_batch_leaves_the_group_as_it_was(world):
    x, peer = full(world, 1, 1), 1 - world.rank
    with pytest.raises(dist.DistBackendError, match="send to self without a matching recv"):
        dist.isend(x, world.rank)
    with pytest.raises(dist.DistBackendError, match="send to self without a matching recv"):
        dist.batch_isend_irecv([P2POp(dist.isend, x, peer), P2POp(dist.isend, x, world.rank)])
    with pytest.raises(dist.DistBackendError, match="sends itself 1 elements"):
        dist.batch_isend_irecv(
            [P2POp(dist.isend, x, world.rank), P2POp(dist.irecv, x.repeat(2), world.rank)]
        )
    with pytest.raises(KeyError), dist._coalescing_manager(device=world.device):
        dist.isend(x, peer)
        raise KeyError
    dist.all_reduce(x)
    assert x.item() == 2


def swap(world, bug):
    x, y, peer = full(world, 2, 1), full(world, 2, 0), 1 - world.rank
    batch = [P2POp(dist.isend, x, peer), P2POp(dist.irecv, y, peer)]
    if bug == "unanswered" and world.rank == 0:
        batch.append(P2POp(dist.irecv, y.clone(), peer))
    (work,) = dist.batch_isend_irecv(batch)
    if bug == "written":
        x.add_(1)
    if bug != "forgotten":
        work.wait()


@pytest.mark.parametrize(
    ("bug", "error", "message"),
    [
        ("unanswered", harness.Deadlock, "recv"),
        ("forgotten", harness.Deadlock, "wait"),
        ("written", AssertionError, "changed a buffer"),
    ],
)
def test_the_checks_see_into_a_batch(bug, error, message):
    options = {"device": "simcuda", "verify": True, "allow_hazards": ["missing-wait"]}
    harness.run(swap, None, **options)
    with pytest.raises(error, match=message):
        harness.run(swap, bug, **options)


def test_a_message_to_oneself_is_verified():
    def lose_the_message(world):
        communicator = dist.group.WORLD._get_backend(world.device).communicator
        launch = communicator._messages.launch

        def into_a_copy(call, device):
            call.convert_tensors(torch.clone)
            return launch(call, device)

        communicator._messages.launch = into_a_copy
        batch = [P2POp(dist.isend, full(world, 1, 1), 0), P2POp(dist.irecv, full(world, 1, 0), 0)]
        dist.batch_isend_irecv(batch)[0].wait()

    with pytest.raises(AssertionError, match=r"element 0 is 0\.0, expected 1\.0"):
        harness.run(lose_the_message, world_size=1, device="simcuda", verify=True, fresh=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.ranks(2, device="simcuda", verify=False)
def test_what_nccl_refuses_is_refused_without_the_checks(world):
    x, peer = torch.ones(2, 2, device=world.device), 1 - world.rank
    column, last = x[:, 0], x.new_ones(2, 2, 2, 2).to(memory_format=torch.channels_last)
    refusals = [
        (ValueError, "ReduceOp.BOR with NCCL", dist.all_reduce, x.int(), ReduceOp.BOR),
        (TypeError, "AVG with boolean", dist.all_reduce, x.bool(), ReduceOp.AVG),
        (TypeError, "not supported for NCCL", dist.broadcast, x.short(), 0),
        (TypeError, "not supported for NCCL", dist.send, x.to(torch.uint32), peer),
        (RuntimeError, "Unsupported Float8", dist.all_reduce, x.to(torch.float8_e4m3fnuz)),
        (RuntimeError, "must be dense", dist.all_reduce, x.to_sparse()),
        (NotImplementedError, "recvAnysource", dist.recv, x),
        (ValueError, "must be contiguous", dist.all_reduce, x.T),
        (ValueError, "must be contiguous", dist.all_gather, [last.clone(), last.clone()], last),
        (ValueError, "must be contiguous", scatter_single, x.new_empty(2), x.T),
        (ValueError, "non-overlapping and dense", dist.send, column, peer),
        (ValueError, "world_size times", gather_single, x.new_empty(7), x),
        (TypeError, "same type", gather_single, x.new_empty(8).half(), x),
        (ValueError, "list of 1 tensors", dist.all_gather, [x.clone()], x),
        (ValueError, "same number of elements", dist.reduce_scatter, x[0], [x, x]),
        (ValueError, "invalid root rank: 2", lambda: dist.reduce(x, group_dst=2)),
        (ValueError, "GLOO", dist.monitored_barrier),
    ]
    if torch.__version__ < "2.15":
        coalesced = dist.all_gather_coalesced, [[x.clone()], [x.clone()]], [x]
        refusals.append((NotImplementedError, "allgather_coalesced", *coalesced))
    for error, message, function, *arguments in refusals:
        with pytest.raises((error, RuntimeError) if message == "GLOO" else error, match=message):
            function(*arguments)
    dist.all_reduce(last)
    assert last.unique().tolist() == [2]
    matrix = torch.arange(4.0, device=world.device).view(2, 2)
    (dist.recv if world.rank else dist.send)(x if world.rank else matrix.T, peer)
    assert x.tolist() == ([[0, 1], [2, 3]] if world.rank else [[1, 1], [1, 1]])  # in memory order


@pytest.mark.ranks(2, device="simcuda", verify=True, check_leaks=True)
def test_a_pipeline_runs_on_batches(world):
    torch.manual_seed(0)
    layers = [nn.Linear(2, 2).to(world.device) for _ in range(2)]
    x, reference = torch.randn(4, 2).to(world.device), copy.deepcopy(nn.Sequential(*layers))
    reference(x).sum().backward()
    stage = pipelining.PipelineStage(layers[world.rank], world.rank, 2, world.device)
    schedule = pipelining.Schedule1F1B(stage, 2, lambda out, _: out.sum(), scale_grads=False)
    schedule.step(target=x) if world.rank else schedule.step(x)
    torch.testing.assert_close(layers[world.rank].weight.grad, reference[world.rank].weight.grad)


@pytest.mark.ranks(2, device="simcuda", check_leaks=True)
def test_the_copies_that_gloo_reduces_are_not_the_users(world):
    x, own = full(world, 2, 1), full(world, 1, 0)
    before = torch.cuda.memory_allocated()
    with harness.watch_devices(world.device):
        scatter_single(own, x)
        dist.all_to_all([own, own.clone()], list(x.split(1)))
    assert torch.cuda.memory_allocated() == before


@pytest.mark.ranks(2, device="simcuda")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_rebuilt_collective_reports_its_timeout(world, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    x, own = full(world, 2, 1), full(world, 1, 0)

    def coalesced(group):
        with dist._coalescing_manager(group):
            scatter_single(own, x, group=group)
            scatter_single(own.clone(), x, group=group)

    for call in (
        lambda group: scatter_single(own, x, group=group),
        coalesced,
        lambda group: dist.all_to_all([own, own.clone()], list(x.split(1)), group),
        lambda group: funcol.reduce_scatter_tensor(x, "sum", 0, group).wait(),
    ):
        group = dist.new_group(timeout=datetime.timedelta(seconds=30))
        if world.rank == 0:
            group.set_timeout(datetime.timedelta(milliseconds=50))
            with pytest.raises(dist.DistBackendError, match="Watchdog caught"):
                call(group), torch.cuda.synchronize()
    world.gather(None)


@pytest.mark.ranks(2, device="simcuda")
@pytest.mark.parametrize(
    ("backend", "error", "text"),
    [
        ("nccl", dist.DistBackendError, "Watchdog caught"),
        ("gloo", RuntimeError, "^Operation timed"),
    ],
)
def test_a_timed_wait_fails_in_its_backends_words(world, backend, error, text):
    group, x = dist.new_group(backend=backend), full(world, 1, 1)
    dist.all_reduce(x, group=group)
    if world.rank == 0:
        with pytest.raises(error, match=text):
            group.allreduce([x]).wait(datetime.timedelta(milliseconds=50))
    world.gather(None)


def test_a_functional_collective_that_one_rank_leaves_out_is_a_deadlock():
    def reduce(world):
        if world.rank == 0:
            funcol.all_reduce(full(world, 1, 1), "max", dist.group.WORLD).wait()

    with pytest.raises(harness.Deadlock, match="all_reduce max"):
        harness.run(reduce, device="simcuda")


@pytest.mark.ranks(2, device="simcuda")
def test_a_premul_sum_leaves_nothing_to_the_garbage_collector(world):
    """torchtitan turns that off, so a cycle would keep each of FSDP's gradient buffers."""

    def reduce():
        dist.all_reduce(x := torch.ones(256, device="cuda"), dist._make_nccl_premul_sum(2.0))
        return x.sum().item()

    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        assert reduce() == 1024
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()
