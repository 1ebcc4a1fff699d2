"""Deadlocks are proved and named. Slow ranks are never accused."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness


def one(world):
    return torch.ones(1, device=world.device)


def early_return(world, fixed):
    if fixed or world.rank == 0:
        dist.all_reduce(one(world))


def one_gather_per_item(world, fixed):
    items = [one(world)] * (2 - world.rank)
    for item in (items + [one(world)] * world.rank) if fixed else items:
        dist.all_gather([one(world), one(world)], item)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x, weight_of_b):
        return self.a(x) + (0 if weight_of_b is None else weight_of_b * self.b(x))


def fsdp2_with_a_parameter_unused_on_one_rank(world, fixed):
    model = fully_shard(Branching(), mesh=world.mesh())
    weight_of_b = world.rank if fixed or world.rank else None
    model(torch.ones(2, device=world.device), weight_of_b).sum().backward()


def ddp_with_uneven_batches(world, fixed):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, device=world.device))
    with model.join(enable=fixed):
        for _ in range(2 + world.rank):
            model(one(world)).backward()


def cycle_of_groups(world, fixed):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if fixed or world.rank else groups[::-1]:
        dist.all_reduce(one(world), group=group)


def cycle_of_functional_collectives(world, fixed):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if fixed or world.rank else groups[::-1]:
        funcol.all_reduce(one(world), "sum", group).item()


def both_in_recv(world, fixed):
    for call in (dist.send, dist.recv) if fixed and world.rank else (dist.recv, dist.send):
        call(one(world), 1 - world.rank)


def wrong_tag(world, fixed):
    (dist.recv if world.rank else dist.send)(
        one(world), 1 - world.rank, tag=0 if fixed else world.rank
    )


def send_nobody_takes(world, fixed):
    if world.rank == 0:
        work = dist.isend(one(world), 1)
        if fixed:
            work.wait()
    elif fixed:
        dist.recv(one(world), 0)


def new_group_on_one_member(world, fixed):
    if fixed or world.rank == 0:
        dist.new_group([0, 1])


def new_group_on_its_members_only(world, fixed):
    if fixed or world.rank == 0:
        dist.new_group([0])


def never_waited_for(world, fixed):
    work = dist.all_reduce(one(world), async_op=True)
    if fixed:
        work.wait()


def gather_against_a_collective(world, fixed):
    calls = [lambda: world.gather(None), dist.barrier]
    for call in calls if fixed or world.rank else calls[::-1]:
        call()


REPORTS = {
    early_return: r"rank 1 returned while rank 0 still.*\n.*\n +0 +all_reduce .*py:\d+ +rank 1",
    one_gather_per_item: r"(?s)rank 1 returned.* 0 +all_gather .*agreed on.* 0-1 +all_gather",
    fsdp2_with_a_parameter_unused_on_one_rank: r"(?s)disagree on the shape.*py:\d+",
    ddp_with_uneven_batches: r"(?s)rank 0 returned.* 1 +all_reduce .*py:\d+",
    cycle_of_groups: r"ranks 0-1 (would )?wait for each other",
    cycle_of_functional_collectives: r"ranks 0-1 wait for each other",
    both_in_recv: r"(?s)0 +recv float32\[1\] from 1 .*1 +recv float32\[1\] from 0",
    wrong_tag: r"(?s)send float32\[1\] to 1 .*recv float32\[1\] from 0 tag=1",
    send_nobody_takes: r"(?s)still pending.* 0 +send float32\[1\] to 1 .* rank 1",
    new_group_on_one_member: r"(?s)rank 1 returned.*new_group\(\[0, 1\]\)",
    new_group_on_its_members_only: r"(?s)new_group\(\[0\]\).*also the ranks outside",
    never_waited_for: r"(?s)nothing waited for it.* 0-1 +all_reduce",
    gather_against_a_collective: r"(?s)0 +barrier.*1 +world.gather",
}


HANGS = [(program, device) for program in REPORTS for device in ("cpu", "simcuda")]
HANGS.remove((wrong_tag, "simcuda"))  # it ignores tags, as NCCL does


@pytest.mark.parametrize(("program", "device"), HANGS)
def test_a_hang_is_named_and_its_fix_passes_next(program, device):
    kind = harness.CollectiveMismatch if "disagree" in REPORTS[program] else harness.Deadlock
    with pytest.raises(kind, match=REPORTS[program]):
        harness.run(program, False, device=device, timeout=60)
    harness.run(program, True, device=device)


def test_a_deadlock_is_found_while_another_rank_is_busy():
    def two_of_three(world):
        if world.rank == 2:
            time.sleep(600)
        dist.recv(torch.ones(1), 1 - world.rank)

    with pytest.raises(harness.Deadlock, match="ranks 0-1 wait for each other"):
        harness.run(two_of_three, world_size=3, timeout=60)


def test_recv_from_any_source():
    def collect(world, extra):
        if world.rank:
            return dist.send(torch.ones(1), 0)
        return sorted(dist.recv(torch.ones(1)) for _ in range(world.size - 1 + extra))

    assert harness.run(collect, 0, world_size=3, verify=True)[0] == [1, 2]
    with pytest.raises(harness.Deadlock, match="from any rank"):
        harness.run(collect, 1, world_size=3, timeout=60)


def spin(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        torch.ones(64, 64).mm(torch.ones(64, 64))


@pytest.mark.parametrize(
    "delay", [time.sleep, spin, lambda s: threading.Event().wait(s)], ids=["sleep", "spin", "event"]
)
def test_a_slow_rank_with_work_pending_is_not_accused(delay, searched):
    def reduce_twice(world):
        first, second = dist.new_group(), dist.new_group()
        x, y = one(world), one(world)
        if world.rank:
            work = dist.all_reduce(x, group=first, async_op=True)
            while not searched.exists():
                delay(0.6)
            dist.all_reduce(y, group=second)
            work.wait()
        else:
            dist.all_reduce(y, group=second)
            dist.all_reduce(x, group=first)
        assert x.item() == y.item() == 2

    harness.run(reduce_twice)


def test_another_thread_may_yet_make_the_call(searched):
    def exchange(world):
        def send_or_put_off():
            if searched.exists():
                dist.send(one(world), 1 - world.rank)
            else:
                put_off()

        def put_off():
            timers.append(threading.Timer(0.6, send_or_put_off))
            timers[-1].start()

        timers = []
        put_off()
        assert dist.recv(one(world), 1 - world.rank) == 1 - world.rank
        timers[-1].join()

    harness.run(exchange)


@pytest.mark.ranks(2, device="cpu")
def test_polling_a_future_or_a_barrier_counts_as_waiting(world):
    polled = dist.all_reduce(one(world), async_op=True)
    while not polled.is_completed():
        time.sleep(0.001)
    dist.all_reduce(one(world), async_op=True).get_future().wait()
    x = one(world)
    dist.all_reduce(x, async_op=True)
    dist.barrier()
    assert x.item() == 2


def test_fixtures_are_torn_down_and_hypothesis_shrinks(suite, pytester):
    result = suite(
        """
        pytestmark = pytest.mark.ranks(2, timeout=60)
        @pytest.fixture
        def resource(world):
            yield
            open(f"released {world.rank}", "w").close()
            dist.barrier()
        def test_deadlock(world, resource): dist.recv(torch.ones(1), 1 - world.rank)

        @given(st.integers(-20, 20))
        def test_two_bugs(world, n):
            dist.all_reduce(torch.ones(1 + (n > 5 and world.rank)))
            if n > -4 or world.rank: dist.barrier()
        """
    )
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines_random(["*CollectiveMismatch*", "*n=6,", "*Deadlock*", "*n=-4,"])
    assert len(list(pytester.path.glob("released *"))) == 2
