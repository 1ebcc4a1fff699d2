"""A wait that ends by itself is no deadlock, and what it breaks stays out of the next test."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed import constants
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

import harness

set_timeout = getattr(dist, "set_timeout", c10d._set_pg_timeout)
SHORT = datetime.timedelta(seconds=1)


def timing_out():
    return pytest.raises(RuntimeError, match=r"(?i)time|closed|reset|monitoredBarrier")


def one(world):
    return torch.ones(1, device=world.device)


def both_receive(world, timeout):
    works = [dist.irecv(one(world), 1 - world.rank, tag=tag) for tag in range(2)]
    with timing_out():
        works[0].wait(timeout)


def one_reduces(world, timeout):
    if world.rank == 0:
        with timing_out():
            dist.all_reduce(one(world), async_op=True).wait(timeout=timeout)


def monitored_barrier(world, timeout):
    if world.rank == 0:
        with timing_out():
            dist.monitored_barrier(timeout=timeout)


def by_the_groups_timeout(world, timeout):
    dist.barrier()  # so that a rank's slow start cannot make new_group itself time out
    group = dist.new_group(timeout=2 * timeout)
    with timing_out():
        dist.recv(one(world), 1 - world.rank, group)


def inside_torch(world, timeout):
    group = dist.new_group()
    dist.barrier(group)
    set_timeout(timeout, group)
    if world.rank == 0:
        with timing_out():
            funcol.all_reduce(one(world), "sum", group).wait()


def in_new_group(world, timeout):
    if world.rank == 0:
        with timing_out():
            dist.new_group(timeout=timeout)


def reduce(world):
    dist.all_reduce(x := one(world))
    return x.item()


@pytest.mark.parametrize(
    ("program", "options"),
    [
        (both_receive, {}),
        (both_receive, {"device": "simcuda", "verify": True, "check_leaks": True}),
        (both_receive, {"verify": False}),
        (one_reduces, {}),
        (monitored_barrier, {}),
        (monitored_barrier, {"verify": False}),
        (by_the_groups_timeout, {}),
        (inside_torch, {}),
        (in_new_group, {}),
    ],
)
def test_an_expected_timeout_passes_and_so_does_the_next_test(program, options, searched):
    harness.run(program, timeout := SHORT, timeout=30, **options)
    # A wait that ends before the driver has looked shows nothing. With verify=False it never looks.
    while options.get("verify", True) and not searched.exists():
        harness.run(program, timeout := 2 * timeout, timeout=30, **options)
    assert harness.run(reduce, **options) == [2, 2]


def test_a_timeout_excuses_no_other_call():
    def also_forget_a_call(world):
        other = dist.new_group()
        both_receive(world, SHORT)
        if world.rank:
            dist.all_reduce(one(world), group=other, async_op=True).get_future()

    with pytest.raises(harness.Deadlock, match=r"(?s)still pending.* 1 +all_reduce"):
        harness.run(also_forget_a_call)


def test_a_timeout_beyond_the_tests_own_leaves_a_deadlock_provable():
    def receive(world):
        group = dist.new_group(timeout=datetime.timedelta(minutes=5))
        dist.recv(one(world), 1 - world.rank, group)

    with pytest.raises(harness.Deadlock):
        harness.run(receive, timeout=60)


def test_a_wait_that_ends_in_time_keeps_the_ranks_warm():
    def wait(world):
        dist.all_reduce(one(world), async_op=True).wait(datetime.timedelta(seconds=30))
        return os.getpid()

    assert harness.run(wait) == harness.run(wait)


def timeout_of(group, world):
    return group._get_backend(world.device).options._timeout


def test_the_default_groups_timeout_does_not_outlive_the_test_that_set_it():
    harness.run(lambda world: set_timeout(SHORT))
    assert harness.run(lambda world: timeout_of(dist.group.WORLD, world).days) == [7, 7]


@pytest.mark.ranks(2)
def test_groups_outwait_a_debugger_unless_the_user_gives_a_timeout(world):
    def mesh_with(timeout):
        is_nccl = world.device.type == "cuda"
        options = dist.ProcessGroupNCCL.Options() if is_nccl else dist.ProcessGroupGloo._Options()
        options._timeout = timeout or options._timeout
        return init_device_mesh(world.device.type, (2,), backend_override={0: options})

    patient = [dist.new_group(), *world.mesh(2, 1).get_all_groups(), mesh_with(None).get_group()]
    assert [timeout_of(group, world).days for group in patient] == [7] * 4
    given = datetime.timedelta(seconds=100)
    assert timeout_of(mesh_with(given).get_group(), world) == given
    for timeout in (given, constants.default_pg_timeout):
        assert timeout_of(dist.new_group(timeout=timeout), world) == timeout
