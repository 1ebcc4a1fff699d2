"""What NCCL is known to have ended has ended on simcuda too, though nothing waited for it."""

import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import tqdm
from torch.distributed import _functional_collectives as funcol

import harness

LARGE = 4 << 20  # gloo's second thread ends a small call long before this one


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


def coalesce(x):
    with dist._coalescing_manager(device=x.device):
        dist.all_reduce(x)


LATER = {
    "synchronize": lambda x: torch.cuda.synchronize(),
    "a sync call": dist.all_reduce,
    "barrier": lambda x: dist.barrier(),
    "wait": lambda x: dist.all_reduce(x, async_op=True).wait(),
    "is_completed": lambda x: poll(dist.all_reduce(x, async_op=True)),
    "a batch": coalesce,
}
IN_CPP = {
    "a future": lambda x: dist.all_reduce(x, async_op=True).get_future().wait(),
    "a functional wait": lambda x: funcol.all_reduce(x, "sum", dist.group.WORLD).wait(),
}


def run(body, **options):
    return harness.run(body, device="simcuda", **options)


def reduce_and_then(world, later):
    x, small = torch.ones(LARGE, device=world.device), torch.ones(1, device=world.device)
    work = dist.all_reduce(x, async_op=True)
    later(small)
    assert x[[0, LARGE // 2, -1]].tolist() == [2, 2, 2]
    return work


@pytest.mark.parametrize("verify", [None, False])
@pytest.mark.parametrize("name", LATER)
def test_a_collective_ends_with_what_follows_it(name, verify):
    run(lambda world: reduce_and_then(world, LATER[name]) and None, verify=verify)


@pytest.mark.parametrize("name", IN_CPP)
def test_also_where_the_later_wait_is_in_cpp(name):
    run(lambda world: reduce_and_then(world, IN_CPP[name]).wait())


@pytest.mark.parametrize(
    ("name", "verify"),
    [("synchronize", None), ("synchronize", False), ("synchronize", True), ("barrier", True)],
)
def test_a_message_ends_with_what_follows_it(name, verify):
    def send_late(world):
        x = torch.full((LARGE,), float(world.rank), device=world.device)
        time.sleep(0.05 * world.rank)
        (dist.isend if world.rank else dist.irecv)(x, 1 - world.rank)
        LATER[name](x)
        last = x[-1].item()
        x.zero_()
        return last

    assert run(send_late, verify=verify) == [1, 1]


def test_a_wait_for_the_last_message_will_do():
    def from_two(world):
        x = torch.full((2,), float(world.rank), device=world.device)
        if world.rank:
            time.sleep(0.1 * (world.rank == 1))
            return dist.send(x[:1], 0)
        dist.irecv(x[:1], 1)
        dist.irecv(x[1:], 2).wait()
        return x.tolist()

    assert run(from_two, world_size=3)[0] == [1, 2]


@pytest.mark.parametrize("name", ["nothing", "another group", "another device"])
def test_what_does_not_stand_in_for_a_wait(name):
    def forget(world):
        group, x = dist.new_group(), torch.ones(1, device=world.device)
        dist.all_reduce(x, async_op=True)
        if name == "another group":
            dist.barrier(group)
        elif name == "another device":
            torch.cuda.synchronize(1 - world.rank)

    with pytest.raises(harness.Deadlock, match="nothing waited for it"):
        run(forget)


DROPPED = {
    "isend": lambda x, group: dist.isend(x, 1, group),
    "a batch": lambda x, group: dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1, group)]),
}


@pytest.mark.parametrize("verify", [None, False, True])
@pytest.mark.parametrize("name", DROPPED)
def test_destroying_a_group_ends_its_calls(name, verify):
    def send_and_leave(world):
        group, x = dist.new_group(), torch.full((2,), float(world.rank), device=world.device)
        if world.rank:
            time.sleep(0.05)
            dist.recv(x, 0, group)
        else:
            DROPPED[name](x, group)
        dist.all_reduce(y := torch.ones(LARGE, device=world.device), group=group, async_op=True)
        dist.destroy_process_group(group)
        return x.tolist(), y[-1].item()

    assert run(send_and_leave, verify=verify) == [([0, 0], 2)] * 2


@pytest.mark.parametrize("peer_destroys", [False, True])
@pytest.mark.parametrize("name", DROPPED)
def test_destroying_a_group_does_not_excuse_a_send_that_nobody_takes(name, peer_destroys):
    def send_and_leave(world):
        group = dist.new_group()
        if world.rank == 0:
            DROPPED[name](torch.ones(1, device=world.device), group)
        world.gather(None)  # gloo refuses a send to a peer that has already left
        if world.rank == 0 or peer_destroys:
            dist.destroy_process_group(group)

    with pytest.raises(harness.Deadlock, match=r"send float32\[1\] to 1"):
        run(send_and_leave)


def test_an_idle_thread_that_began_under_watch_devices_hides_no_deadlock():
    def receive(world):
        with harness.watch_devices(world.device):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            tqdm.TMonitor(tqdm.tqdm, 10)  # as torch.compile starts one
        dist.recv(torch.ones(1, device=world.device), 1 - world.rank)

    with pytest.raises(harness.Deadlock, match="recv float32"):
        run(receive)


def test_destroying_a_group_hides_no_exception():
    def fail(world):
        group = dist.new_group()
        try:
            dist.irecv(torch.ones(1, device=world.device), 1 - world.rank, group)
            raise KeyError("the cause")
        finally:
            dist.destroy_process_group(group)

    with pytest.raises(KeyError, match="the cause"):
        run(fail)


def test_the_next_test_does_not_wait_for_what_an_unchecked_one_has_left():
    def leave(world):
        dist.irecv(torch.ones(1, device=world.device), 1 - world.rank, dist.new_group())

    with harness.RankPool(2, device="simcuda", verify=False) as pool:
        pool.run(leave)
        pool.run(lambda world: dist.barrier())


def test_a_callback_may_wait_for_a_later_call():
    def nested(world):
        def reduce_again(done):
            dist.all_reduce(done.value()[0])
            return done.value()[0]

        time.sleep(0.05 * world.rank)
        work = dist.all_reduce(torch.ones(1, device=world.device), async_op=True)
        return work.get_future().then(reduce_again).wait().item()

    assert run(nested) == [4, 4]


def test_nothing_keeps_a_work_that_has_ended():
    def exchange(world):
        x = torch.ones(1, device=world.device)
        work = (dist.isend if world.rank else dist.irecv)(x, 1 - world.rank)
        work.wait()
        kept = weakref.ref(work)
        del work
        gc.collect()
        assert kept() is None

    run(exchange)
