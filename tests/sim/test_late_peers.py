"""A collective returns at its launch, and what follows it is queued until the peers come."""

import contextlib
import copy
import datetime
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import harness

two = pytest.mark.ranks(2, device="simcuda")


def run(body, **options):
    return harness.run(body, world_size=2, device="simcuda", **options)


@contextlib.contextmanager
def rank_1_late(world):
    """Rank 1 enters the block only once rank 0 has left it."""
    if world.rank == 1:
        world.gather(None)
    yield
    if world.rank == 0:
        world.gather(None)


@pytest.mark.ranks(2, device="simcuda")
@pytest.mark.ranks(2, shapes_only=True)
def test_a_gloo_barrier_may_come_before_or_after_a_collective(world):
    on_hosts, x = dist.new_group(backend="gloo"), torch.ones(4, device=world.device)
    if world.rank == 1:
        dist.barrier(on_hosts)
    dist.all_reduce(x)
    x /= 4
    if world.rank == 0:
        dist.barrier(on_hosts)
    assert x.tolist() == [0.5] * 4


def test_the_same_with_a_host_sync_is_a_deadlock():
    def body(world):
        on_hosts, x = dist.new_group(backend="gloo"), torch.ones(1, device=world.device)
        if world.rank == 1:
            dist.barrier(on_hosts)
        dist.all_reduce(x)
        (x / 2).item()
        if world.rank == 0:
            dist.barrier(on_hosts)

    with pytest.raises(harness.Deadlock, match=r"(?s)0 +all_reduce.*1 +barrier"):
        run(body)


@two
def test_a_key_in_the_store_may_follow_a_broadcast(world):
    store, x = dist.distributed_c10d._get_default_store(), torch.full((2,), 7 + world.rank).cuda()
    if world.rank == 1:
        store.wait([f"sent {world.seed}"])
    dist.broadcast(x, 0)
    if world.rank == 0:
        store.set(f"sent {world.seed}", "")
    assert x.tolist() == [7, 7]


@pytest.mark.parametrize("syncs", [False, True])
def test_an_all_reduce_is_no_barrier_between_hosts(tmp_path, syncs):
    def body(world):
        x = torch.ones(1, device=world.device)
        world.gather(None)
        if world.rank == 0:
            give_up = time.monotonic() + (0.3 if syncs else 60)
            while not (tmp_path / "looked").exists() and time.monotonic() < give_up:
                time.sleep(0.01)
            (tmp_path / "data").touch()
        dist.all_reduce(x)
        if syncs:
            torch.cuda.synchronize()
        is_there = (tmp_path / "data").exists()
        (tmp_path / "looked").touch()
        return is_there

    assert run(body)[1] is syncs


@two
def test_a_future_is_complete_at_launch_and_a_work_is_not(world):
    x, parts = torch.ones(2, device=world.device), list(torch.zeros(2, 2, device=world.device))
    with rank_1_late(world):
        work = dist.all_reduce(x, async_op=True)
        future = work.get_future()
        assert future.done()
        assert future.value()[0].data_ptr() == x.data_ptr()
        doubled = future.then(lambda done: done.value()[0] * 2).wait()
        stacked = dist.all_gather(parts, doubled, async_op=True).get_future().wait()[0]
        if world.rank == 0:
            assert not any(
                work.is_completed() or torch.cuda.current_stream().query() for _ in "abc"
            )
    assert stacked.tolist() == [[4, 4], [4, 4]]


def work_behind_collectives(world, model):
    """Uses random numbers, CPU scalars that change, running statistics, attention and backward."""
    x, scale = torch.randn(4, 8, device=world.device), torch.tensor(2.0)
    dist.all_reduce(x)
    hidden = model(x * scale)
    scale.fill_(100)
    heads = hidden.view(1, 1, 4, 8)
    F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5).square().sum().backward()
    gradient = funcol.all_reduce(model[0].weight.grad, "sum", dist.group.WORLD).t()
    order = gradient.sum(0).argsort()
    dist.broadcast(order, 1)
    return [
        gradient[order],
        model[1].running_mean,
        torch.rand(2, device=world.device),
        torch.rand(2),
    ]


@two
def test_queued_ops_give_the_values_and_layouts_of_prompt_ones(world):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).to(world.device)
    twin = copy.deepcopy(model)
    torch.manual_seed(world.rank)
    prompt = work_behind_collectives(world, model)
    torch.manual_seed(world.rank)
    with rank_1_late(world):
        queued = work_behind_collectives(world, twin)
    torch.testing.assert_close(queued, prompt, rtol=0, atol=0, check_stride=True)


@two
def test_fsdp_frees_its_parameters_under_queued_ops(world):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(world.device)
    sharded, x = copy.deepcopy(plain), torch.randn(2, 4, device=world.device)
    for part in (sharded[0], sharded[2], sharded):
        fully_shard(part, mesh=world.mesh())
    with rank_1_late(world):
        for _ in range(2):
            sharded(x).sum().backward()
    for _ in range(2):
        plain(x).sum().backward()
    for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(DTensor.full_tensor(ours.grad), theirs.grad)


@two
def test_a_bad_argument_raises_at_its_line_though_the_op_is_queued(world):
    x = torch.ones(2, device=world.device)
    with rank_1_late(world):
        dist.all_reduce(x)
        x += 1
        if world.rank == 0:
            with pytest.raises(RuntimeError, match="size of tensor a"):
                x += torch.ones(3, device=world.device)
    assert x.tolist() == [3, 3]


def test_a_bad_value_in_a_queued_op_fails_the_test():
    def body(world):
        index, table = torch.tensor([2]).cuda(), torch.ones(3).cuda()
        with rank_1_late(world):
            dist.all_reduce(index)
            if world.rank == 0:
                table[index]

    with pytest.raises(torch.AcceleratorError, match=r"(?s)out of bounds.*launched at.*late_peers"):
        run(body)


@pytest.mark.ranks(2, shapes_only=True)
def test_a_stand_in_that_comes_late_is_still_one(world):
    big = torch.randn(2**20, device=world.device)
    total = big.sum() if world.rank else torch.ones((), device=world.device)
    with rank_1_late(world):
        dist.all_reduce(total)
        dist.all_reduce(big)
        doubled, product = total * 2, big * big
    for each in (doubled, product):
        with pytest.raises(harness.HarnessError, match="needs true values"):
            harness.assert_matches(each, torch.ones(each.shape))


def send_first(world, numel):
    peer, x = 1 - world.rank, torch.full((numel,), world.rank, device=world.device)
    dist.send(x, peer)
    x.fill_(-1)[0].item()
    dist.recv(x, peer)
    return x[-1].item()


@pytest.mark.parametrize("options", [{"allow_hazards": "p2p-order"}, {"verify": False}])
def test_small_sends_are_buffered(options):
    assert run(lambda world: send_first(world, 7), **options) == [1, 0]


@pytest.mark.parametrize(("numel", "allowed"), [(7, ()), (2**22 + 1, "p2p-order")])
def test_sends_that_cross_are_a_deadlock_unless_they_are_small_and_allowed(numel, allowed):
    with pytest.raises(harness.Deadlock, match=r"send int64"):
        run(lambda world: send_first(world, numel), allow_hazards=allowed)


@pytest.mark.parametrize("allowed", [(), "group-order"])
def test_one_buffer_in_two_groups_in_opposite_orders_is_a_deadlock(allowed):
    def body(world):
        groups, x = [dist.new_group(), dist.new_group()], torch.ones(1, device=world.device)
        for group in groups[:: 1 if world.rank else -1]:
            dist.all_reduce(x, group=group)
        x.item()

    with pytest.raises(harness.Deadlock, match="wait for each other"):
        run(body, allow_hazards=allowed)


@two
@pytest.mark.parametrize("hook", [None, "ALLREDUCE", "FP16_COMPRESS"])
def test_ddp_and_its_hooks_in_cpp_run_ahead(world, hook):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, bias=False).cuda())
    if hook:
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
    x = torch.full((2,), 1.0 + world.rank, device=world.device)
    for _ in range(2):  # after which its buckets are fixed
        model(x).backward()
    with rank_1_late(world):
        model(x).backward()
    assert model.module.weight.grad.tolist() == [[4.5, 4.5]]


@two
def test_polling_a_stream_sees_a_receive_end(world):
    x = torch.full((2,), world.rank, device=world.device)
    (dist.recv if world.rank else dist.send)(x, 1 - world.rank)
    while not torch.cuda.current_stream().query():
        time.sleep(0.001)
    assert x.tolist() == [0, 0]


def through_a_slice_of_the_storage(x):
    return torch.empty(0, device=x.device).set_(x.untyped_storage()[:4]).item()


def under_another_default_dtype(x):
    torch.set_default_dtype(torch.float64)
    third = x.long() / 3
    torch.set_default_dtype(torch.float32)
    return third.item() * 3


@two
@pytest.mark.parametrize("read", [through_a_slice_of_the_storage, under_another_default_dtype])
def test_an_odd_way_to_read_a_pending_buffer(world, read):
    x = torch.ones(1, device=world.device)
    time.sleep(0.3 * world.rank)
    dist.all_reduce(x)
    assert read(x) == 2


def test_a_rank_that_is_interrupted_in_a_wait_reports_no_error_of_the_simulators():
    def wait_for_a_sleeper(world):
        dist.barrier()
        time.sleep(60 * world.rank)
        work = dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        work.wait(datetime.timedelta(seconds=60))

    with pytest.raises(harness.RankCrash, match="was interrupted"):
        harness.run(wait_for_a_sleeper, device="simcuda")


@pytest.mark.ranks(2, shapes_only=True)
def test_calls_in_turn_start_no_further_threads(world, monkeypatch):
    def step():
        dist.all_reduce(torch.ones(2**20, device="cuda"))
        torch.cuda.synchronize()
        time.sleep(0.01)  # for its thread to fall idle

    step()
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda t: (started.append(t), start(t)))
    for _ in range(20):
        step()
    assert len(started) < 5
