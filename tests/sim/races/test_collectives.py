"""Each program races with a collective, and its ``fixed`` twin does not."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist
from torch import cuda
from torch.distributed import _functional_collectives as funcol

import harness

PROGRAMS = []
started = []  # works that a program leaves behind when it fails


def until_done(future):
    """Let the call end on the host. Unlike a wait, that orders no stream."""
    while not future.done():
        time.sleep(0.001)


def races(rule):
    def add(program):
        PROGRAMS.append(pytest.param(program, rule, id=program.__name__))
        return program

    return add


def start_sum(group=None):
    tensor = torch.ones(4, device="cuda")
    started.append(work := dist.all_reduce(tensor, group=group, async_op=True))
    return tensor, work


def after_current():
    stream = cuda.Stream()
    stream.wait_stream(cuda.current_stream())
    return stream


@races("missing-wait")
def list_read_after_a_later_call(fixed):
    """The later call orders NCCL's kernel, but not torch's copy into the list."""
    own = torch.ones(2, device="cuda")
    whole = torch.zeros(2, 2, device="cuda")
    if fixed:
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        started.append(gather(whole, own, async_op=True))
    else:
        started.append(dist.all_gather(list(whole), own, async_op=True))
    dist.all_reduce(own)
    assert whole.sum().item() == 4


@races("host-race")
def download_read_after_a_barrier(fixed):
    group = None if fixed else dist.new_group(backend="gloo")
    host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    dist.barrier(group)
    assert host.tolist() == [1, 1]


@races("host-race")
def download_read_after_a_blocking_wait(fixed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_NCCL_BLOCKING_WAIT", "True")
        group = dist.new_group()
    host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    if work := dist.all_reduce(torch.ones(1, device="cuda"), group=group, async_op=fixed):
        work.wait()
    assert host.tolist() == [1, 1]


@races("missing-wait")
def flag_read_long_after_the_launch(fixed):
    """pytorch 115710."""
    flag, work = start_sum()
    until_done(work.get_future())
    if fixed:
        work.wait()
    assert flag.cpu().tolist() == [2] * 4


@races("missing-wait")
def wait_on_another_stream(fixed):
    tensor, work = start_sum()
    with cuda.stream(None if fixed else cuda.Stream()):
        work.wait()
    tensor.sum()


@races("missing-wait")
def input_written_but_not_read(fixed):
    shard, whole = torch.ones(2, device="cuda"), torch.empty(4, device="cuda")
    started.append(dist.all_gather(list(whole.chunk(2)), shard, async_op=True))
    shard.mul(2) if fixed else shard.mul_(1)


@races("missing-wait")
def the_other_half_of_a_bucket(fixed):
    bucket = torch.ones(8, device="cuda")
    started.append(dist.all_reduce(bucket[:4], async_op=True))
    bucket[4 if fixed else 3 :].sum()


@races("missing-wait")
def a_sync_call_orders_only_its_own_group(fixed):
    other = dist.new_group()
    tensor, _ = start_sum()
    dist.all_reduce(torch.ones(1, device="cuda"), group=None if fixed else other)
    tensor.sum()


@races("missing-wait")
def two_groups_on_one_buffer(fixed):
    other = dist.new_group()
    tensor, _ = start_sum()
    dist.all_reduce(tensor, group=None if fixed else other)


@races("stream-race")
def input_from_a_side_stream(fixed):
    with cuda.stream(side := cuda.Stream()):
        tensor = torch.ones(4, device="cuda")
    if fixed:
        cuda.current_stream().wait_stream(side)
    dist.all_reduce(tensor)
    cuda.synchronize()


@races("stream-race")
def sync_call_on_a_side_stream(fixed):
    tensor = torch.ones(4, device="cuda")
    with cuda.stream(after_current()):
        dist.all_reduce(tensor)
        if fixed:
            dist.barrier()
    tensor.sum()


@races("missing-wait")
def only_a_timed_wait_blocks_the_host(fixed):
    tensor, work = start_sum()
    with cuda.stream(cuda.Stream()):
        work.wait(datetime.timedelta(seconds=60 if fixed else 0))
    tensor.sum()


@races("missing-wait")
def polling(fixed):
    tensor, work = start_sum()
    while fixed and not work.is_completed():
        time.sleep(0.001)
    tensor.sum()


@races("missing-wait")
def received_before_the_wait(fixed):
    sent, received = torch.ones(2, 4, device="cuda")
    peer = 1 - dist.get_rank()
    ops = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
    started.extend(dist.batch_isend_irecv(ops))
    (sent if fixed else received).sum()


@races("missing-wait")
def functional_result(fixed):
    result = funcol.all_reduce(torch.ones(4, device="cuda"), "sum", dist.group.WORLD)
    started.append(result)
    with cuda.stream(None if fixed else cuda.Stream()):
        result.wait()
    result.sum()


@races("missing-wait")
def future_value(fixed):
    _, work = start_sum()
    future = work.get_future()
    if not fixed:
        until_done(future)
    (future.wait() if fixed else future.value())[0].sum()


@races("stream-race")
def callback_runs_on_a_stream_of_its_own(fixed):
    tensor, work = start_sum()
    averaged = work.get_future().then(lambda done: done.value()[0].div_(2))
    started.append(averaged)
    with cuda.stream(None if fixed else cuda.Stream()):
        torch.futures.wait_all([averaged])
    work.wait()
    tensor.sum()


@races("early-free")
def dropped_and_awaited_on_another_stream(fixed):
    start_sum()
    work = started.pop()
    with cuda.stream(None if fixed else cuda.Stream()):
        work.wait()
    del work  # which holds the call's outputs
    torch.ones(1, device="cuda")


def finish():
    while started:
        started.pop().wait()
    cuda.synchronize()


@pytest.mark.parametrize(("program", "rule"), PROGRAMS)
@pytest.mark.ranks(2, device="simcuda")
def test_the_race_is_caught_and_its_twin_passes(world, program, rule):
    program(True)
    finish()
    with pytest.raises(harness.StreamRace, match=rf"allow_hazards=\['{rule}'\]") as race:
        program(False)
    finish()
    assert ("wait()" in str(race.value)) == (rule not in ("stream-race", "host-race"))


@pytest.mark.ranks(2, device="simcuda")
def test_synchronizing_the_device_waits_for_callbacks(world):
    def slowly_halve(done):
        time.sleep(0.05)
        done.value()[0].div_(2)

    tensor, work = start_sum()
    work.get_future().then(slowly_halve)
    cuda.synchronize()
    assert tensor.tolist() == [1] * 4


@pytest.mark.ranks(2, device="simcuda")
def test_a_broadcast_only_reads_at_its_root(world):
    tensor = torch.ones(4, device="cuda")
    work = dist.broadcast(tensor, 0, async_op=True)
    if world.rank == 0:
        tensor.sum()
    else:
        with pytest.raises(harness.StreamRace, match="sum reads a buffer of broadcast"):
            tensor.sum()
    work.wait()


@pytest.mark.ranks(2, device="simcuda")
def test_gloo_reads_pinned_memory_on_the_host(world):
    group = dist.new_group(backend="gloo")
    staged = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    with pytest.raises(harness.StreamRace, match="host-race"):
        dist.all_reduce(staged, group=group)
    cuda.synchronize()
    dist.all_reduce(staged, group=group)
    assert staged.tolist() == [2] * 4


@pytest.mark.ranks(2, device="simcuda")
def test_a_callbacks_collective_comes_before_the_next_one(world):
    def gather(done):
        return dist.all_gather(list(gathered.chunk(2)), done.value()[0])

    summed, gathered, later = (torch.ones(size, device="cuda") for size in (2, 4, 3))
    dist.barrier()
    if world.rank == 0:  # its callback has to wait, and rank 1's runs at once
        future = dist.all_reduce(summed, async_op=True).get_future().then(gather)
    world.gather(None)
    if world.rank == 1:
        time.sleep(0.1)  # late, so that rank 0 comes to its next call meanwhile
        until_done(reduced := dist.all_reduce(summed, async_op=True).get_future())
        future = reduced.then(gather)
    dist.all_reduce(later)
    future.wait()
    assert gathered.tolist() + later.tolist() == [2] * 7


@pytest.mark.ranks(2, device="simcuda")
def test_the_result_of_all_gather_is_one_tensor_as_on_nccl(world):
    own = torch.full((3,), world.rank, device="cuda")
    work = dist.all_gather([torch.empty_like(own) for _ in range(2)], own, async_op=True)
    [stacked] = work.get_future().wait()
    assert (stacked.device, stacked.tolist()) == (own.device, [[0] * 3, [1] * 3])
