"""A group's timeout, and faults on demand, under the marker and ``run``."""

import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

import harness


def run(body, **options):
    return harness.run(body, world_size=2, **{"device": "simcuda", **options})


def impatient_group(seconds=0.3, **variables):
    os.environ.update(variables)
    group = dist.new_group()
    group.set_timeout(datetime.timedelta(seconds=seconds))
    for name in variables:
        del os.environ[name]
    return group


def dawdle(world):
    if world.rank == 1:
        time.sleep(100)


@pytest.mark.parametrize("verify", [None, False])
def test_the_watchdog_cannot_be_caught_and_names_the_late_rank(verify):
    def body(world):
        group, x = impatient_group(), torch.ones(1, device=world.device)
        dawdle(world)
        try:
            dist.all_reduce(x, group=group)
            x.item()
        except Exception:
            return

    report = r"(?s)Watchdog caught.*all_reduce.* 300 milliseconds.*Stack of rank 1:.*in dawdle"
    with pytest.raises(harness.RankTimeout, match=report):
        run(body, verify=verify)


@pytest.mark.parametrize(
    "variables", [{"TORCH_NCCL_BLOCKING_WAIT": "1"}, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}]
)
def test_a_variable_makes_it_an_exception(variables):
    def body(world):
        group, x = impatient_group(**variables), torch.ones(1, device=world.device)
        if world.rank == 0:
            with pytest.raises(dist.DistBackendError, match=r"Watchdog caught.*waits for rank 1"):
                dist.all_reduce(x, group=group, async_op=True).wait(), x.item()
            with pytest.raises(dist.DistBackendError, match="aborted"):
                dist.all_reduce(x, group=group)
        world.gather(None)
        dist.all_reduce(y := torch.ones(1, device=world.device))
        return y.item()

    assert run(body) == [2, 2]


def test_without_error_handling_it_is_only_logged(capfd):
    def body(world):
        group = impatient_group(0.05, TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
        time.sleep(world.rank)
        dist.all_reduce(x := torch.ones(1, device=world.device), group=group)
        return x.item()

    assert run(body) == [2, 2]
    assert "Watchdog caught collective operation timeout" in capfd.readouterr().err


def test_time_in_simulated_kernels_does_not_count():
    def body(world):
        group, x = impatient_group(1), torch.ones(1000, 1000, device=world.device)
        y, end = x @ x[0], time.monotonic() + 1.5 * world.rank
        world.gather(None)
        while time.monotonic() < end:
            x @ x
        dist.all_reduce(y, group=group)
        return y[0].item()

    assert run(body) == [2000, 2000]


def three_calls(world, group=None):
    times = []
    for _ in range(3):
        start = time.monotonic()
        dist.all_reduce(x := torch.ones(1, device=world.device), group=group)
        assert x.item() == 2
        times.append(time.monotonic() - start)
    return times


@pytest.mark.parametrize("device", ["cpu", "simcuda"])
@pytest.mark.parametrize(("fault", "late"), [("stall:1@2:0.2", [1]), ("slow:1@2:0.2", [1, 2])])
def test_a_rank_is_late_on_demand(device, fault, late):
    times = run(three_calls, device=device, faults=fault, verify=device == "simcuda" and None)[1]
    assert all(times[call] >= 0.2 for call in late)


@pytest.mark.ranks(2, device="simcuda", faults="kill:1@2")
@pytest.mark.ranks(2, device="simcuda", faults="stall:1@2")
def test_a_survivor_that_handles_the_timeout_passes(world):
    group = impatient_group(TORCH_NCCL_BLOCKING_WAIT="1", seconds=60)
    dist.all_reduce(x := torch.ones(1, device=world.device), group=group)
    assert x.item() == 2
    group.set_timeout(datetime.timedelta(seconds=0.3))
    dist.all_reduce(x, group=group)
    with pytest.raises(dist.DistBackendError, match=r"Watchdog caught.*waits for rank 1") as raised:
        x.item()
    assert "Connection" not in str(raised.value)


def test_one_that_does_not_is_ended_by_the_watchdog():
    with pytest.raises(harness.RankTimeout, match="Watchdog caught") as raised:
        run(lambda world: three_calls(world, impatient_group(1)), faults="kill:1@1")
    assert "As the test asks, rank 1 is killed at its call 1." in raised.value.__notes__


def test_a_fault_that_never_comes_fails_the_test():
    with pytest.raises(harness.HarnessError, match="kill:1@4 never happened"):
        run(three_calls, faults=["kill:1@4"])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("kill:2@1", "rank 2, which does not exist. The ranks are 0 to 1"),
        ("kill:1@0", "count from 1"),
        ("slow:1@1", "is no fault. Write kill:RANK@N"),
        ("kill:1@1:5", "is no fault"),
        ("burn:1@1", "is no fault"),
    ],
)
def test_a_bad_fault_is_refused(fault, words):
    with pytest.raises(ValueError, match=words):
        run(three_calls, faults=fault)


def test_a_stall_in_a_replay_meets_the_watchdog():
    def body(world):
        group, x = impatient_group(), torch.ones(1, device=world.device)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(x, group=group)
        graph.replay()

    with pytest.raises(harness.RankTimeout, match="Watchdog caught"):
        run(body, faults="stall:1@1:100")


def test_making_a_group_outlasts_its_timeout():
    def body(world):
        time.sleep(0.3 * world.rank)
        return dist.new_group(timeout=datetime.timedelta(seconds=0.05)).size()

    assert run(body) == [2, 2]
