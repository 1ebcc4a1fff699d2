"""The harness's records of calls keep no tensor alive, so check_leaks sees only the user's."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn

import harness

KEPT = []


def send_and_receive(world, x):
    calls = [(dist.isend, x), (dist.irecv, torch.empty_like(x))]
    in_turn = calls[::-1] if world.rank else calls  # NCCL may hang if both send first
    for work in [start(tensor, 1 - world.rank) for start, tensor in in_turn]:
        work.wait()


def batch(world, x):
    calls = (dist.isend, x), (dist.irecv, torch.empty_like(x))
    for work in dist.batch_isend_irecv([dist.P2POp(*call, 1 - world.rank) for call in calls]):
        work.wait()


def wait_by_a_future(world, x):
    dist.all_reduce(x, async_op=True).get_future().wait()


def wait_by_a_barrier(world, x):
    dist.all_reduce(x, async_op=True)
    dist.barrier()


def never_wait_for_a_call_on_the_group(world, x):
    dist.group.WORLD.allreduce([x])
    dist.barrier()


def functional(world, x):
    funcol.all_reduce(x, "sum", dist.group.WORLD).wait()


def ddp(world, x):
    nn.parallel.DistributedDataParallel(nn.Linear(4, 4, device=x.device))(x).sum().backward()


PROGRAMS = [
    send_and_receive,
    batch,
    wait_by_a_future,
    wait_by_a_barrier,
    never_wait_for_a_call_on_the_group,
    functional,
    ddp,
]


@pytest.mark.parametrize("verify", [None, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_no_call_leaks(program, verify):
    def run(world):
        program(world, torch.ones(4, device=world.device))

    harness.run(run, device="simcuda", verify=verify, check_leaks=True)


def test_a_buffer_that_the_user_keeps_is_a_leak():
    def keep(world):
        KEPT.append(x := torch.ones(4, device=world.device))
        send_and_receive(world, x)

    with pytest.raises(AssertionError, match="leaked 16 bytes"):
        harness.run(keep, device="simcuda", verify=True, check_leaks=True)


def test_a_forgotten_wait_is_named_as_that_and_not_as_a_leak():
    def forget(world):
        dist.all_reduce(torch.ones(4, device=world.device), async_op=True)

    with pytest.raises(harness.Deadlock, match="nothing waited"):
        harness.run(forget, device="simcuda", check_leaks=True)
