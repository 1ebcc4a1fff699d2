"""NCCL's order: programs that gloo runs to their end, and that hang on GPUs."""

import dataclasses
import datetime
import threading
import time

import pytest
import torch
import torch.distributed as dist

import harness
from harness import backends
from harness._compat.dispatcher import functional_batches

MB = 1 << 20


def run(body, *args, **options):
    return harness.run(lambda world: body(world, *args), **{"device": "simcuda", **options})


def run_lazily(body, *args, **options):
    def without_a_device_id(world):
        torch.cuda.set_device(world.device)
        dist.init_process_group("nccl")
        return body(world, *args)

    return run(without_a_device_id, init=False, **options)


def report_of(body, *args, runner=run, **options):
    with pytest.raises(harness.Deadlock) as caught:
        runner(body, *args, **options)
    return str(caught.value)


def one(world):
    return torch.ones(1, device=world.device)


def wait_for(*works):
    for work in works:
        work.wait()


def exchange(world, how, nbytes=4, groups=(None, None)):
    """Each rank sends to the next, and receives from the one before."""
    sent = torch.full((nbytes,), world.rank, dtype=torch.uint8, device=world.device)
    received, before = torch.empty_like(sent), (world.rank - 1) % world.size
    ops = [
        dist.P2POp(dist.isend, sent, (world.rank + 1) % world.size, groups[world.rank % 2]),
        dist.P2POp(dist.irecv, received, before, groups[before % 2]),
    ]
    if how == "irecv first" or (how == "in turn" and world.rank % 2):
        ops.reverse()
    if how == "batched":
        wait_for(*dist.batch_isend_irecv(ops))
    else:
        wait_for(*[op.op(op.tensor, op.peer, op.group) for op in ops])
    assert received[-1].item() == before


# Messages


def test_both_ranks_isend_64_mb_and_then_irecv():
    """nccl 479."""
    report = report_of(exchange, "isend first", 64 * MB)
    assert "ranks 0-1 would wait for each other for ever" in report
    assert "batch_isend_irecv" in report and "sometimes" not in report
    for rank in range(2):
        (row,) = (line for line in report.splitlines() if line.startswith(f"  {rank} "))
        assert row.index(f"to {1 - rank}") < row.index(f"from {1 - rank}")
        assert row.count("test_order.py:") == 2


def test_64_mb_in_a_batch():
    run(exchange, "batched", 64 * MB)


def test_small_sends_hang_only_sometimes():
    report = report_of(exchange, "isend first")
    assert "may wait" in report and "hangs only sometimes" in report and "buffered" in report
    assert "batch_isend_irecv" in report and "allow_hazards=['p2p-order']" in report


def test_receives_are_never_buffered():
    report = report_of(exchange, "irecv first", world_size=3)
    assert "ranks 0-2 would wait" in report and "sometimes" not in report
    assert "batch_isend_irecv" in report


def test_blocking_sends_get_the_same_explanation():
    def send_first(world):
        dist.send(one(world), 1 - world.rank)
        dist.recv(one(world), 1 - world.rank)

    report = report_of(send_first)
    assert "hangs only sometimes" in report and "batch_isend_irecv" in report


@pytest.mark.parametrize("how", ["batched", "in turn"])
def test_correct_exchanges(how):
    run(exchange, how)


@pytest.mark.skipif(not functional_batches(), reason="this torch has no functional messages")
def test_functional_messages():
    def swap(world, is_batched):
        ops, peer, name = torch.ops._c10d_functional, 1 - world.rank, dist.group.WORLD.group_name
        x, y = one(world), one(world)
        if is_batched:
            results = ops.batch_p2p_ops(["isend", "irecv"], [peer] * 2, [0, 0], [x, y], name)
        else:
            results = ops.isend(x, peer, 0, name), ops.irecv(y, peer, 0, name)
        for result in results:
            ops.wait_tensor(result)

    run(swap, True)
    assert "batch_isend_irecv" in report_of(swap, False)


def test_a_group_for_each_direction():
    run(lambda world: exchange(world, "irecv first", 4, (dist.new_group(), dist.new_group())))


@pytest.mark.parametrize(
    "options",
    [
        {"allow_hazards": ["p2p-order"]},
        {"verify": False},
        {"device": "cpu"},
    ],
    ids=str,
)
def test_where_the_order_is_not_checked(options):
    run(lambda world: [exchange(world, "isend first") for _ in range(3)], **options)


def test_a_message_blocks_a_collective_on_any_stream():
    def crossed(world):
        x, y = one(world), one(world)
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        message = dist.irecv(x, 0) if world.rank else None
        with torch.cuda.stream(side):
            total = dist.all_reduce(y, async_op=True)
        wait_for(message or dist.isend(x, 1), total)

    report = report_of(crossed)
    assert "would wait" in report and "whatever their streams" in report


def test_the_verdict_does_not_depend_on_which_rank_is_late():
    def late(world, rank):
        time.sleep(0.7 * (world.rank == rank))
        exchange(world, "irecv first")

    assert report_of(late, 0) == report_of(late, 1)


def test_a_cycle_is_found_after_many_calls_and_in_a_long_batch():
    def long_run(world, how):
        x, peer = one(world), 1 - world.rank
        wait_for(*[dist.all_reduce(one(world), async_op=True) for _ in range(300)])
        ops = [dist.P2POp(dist.isend, x, peer) for _ in range(200)]
        ops += [dist.P2POp(dist.irecv, one(world), peer) for _ in range(200)]
        wait_for(*dist.batch_isend_irecv(ops))
        exchange(world, how)

    run(long_run, "batched")
    assert "recv uint8[4] from 1" in report_of(long_run, "irecv first")


def test_a_run_without_an_end_is_stopped(monkeypatch):
    monkeypatch.setattr("harness.collectives.in_driver.order._BACKLOG", 100)

    def for_ever(world):
        while True:
            exchange(world, "irecv first")

    assert "batch_isend_irecv" in report_of(for_ever)


def test_a_refused_batch_takes_no_place_in_the_order():
    def refused_first(world, how):
        if world.rank:
            x = torch.ones(4, dtype=torch.uint8, device=world.device)
            with pytest.raises(dist.DistBackendError, match="send to self"):
                dist.batch_isend_irecv([dist.P2POp(dist.isend, x, r) for r in (0, 1)])
        exchange(world, how)

    run(refused_first, "in turn")
    assert "would wait" in report_of(refused_first, "irecv first")


def test_a_cycle_may_span_a_fixture_and_its_test(suite):
    result = suite(
        """
        @pytest.fixture
        def receiving(world):
            return dist.irecv(torch.ones(1, device=world.device), 1 - world.rank)

        @pytest.mark.ranks(2, device="simcuda")
        def test_crossed(world, receiving):
            dist.send(torch.ones(1, device=world.device), 1 - world.rank)
            receiving.wait()

        @pytest.mark.ranks(2, device="simcuda")
        def test_next(world):
            dist.barrier()
    """,
        "--harness-devices=simcuda",
    )
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["E*Deadlock: on NCCL, ranks 0-1 would wait*"])


# Lazy communicators

lazy = pytest.mark.skipif(torch.__version__ >= "2.15", reason='"nccl" is always eager from 2.15')


def message_behind_a_collective(world):
    x = one(world)
    (dist.recv if world.rank else dist.send)(x, 1 - world.rank)  # which makes the communicators
    dist.all_reduce(x)
    message = dist.irecv(x, 0) if world.rank else None
    total = dist.all_reduce(one(world), async_op=True)
    wait_for(message or dist.isend(x, 1), total)


@lazy
def test_without_a_device_id_messages_pass_the_group_s_collectives():
    run_lazily(message_behind_a_collective)
    assert "one communicator" in report_of(message_behind_a_collective)


@lazy
def test_a_pair_s_communicator_serves_both_directions():
    assert "batch_isend_irecv" in report_of(exchange, "irecv first", runner=run_lazily)


@lazy
def test_a_lazy_ring_hangs_only_while_it_makes_its_communicators():
    def ring(world, first):
        exchange(world, first)
        exchange(world, "irecv first")

    run_lazily(ring, "in turn", world_size=3)
    report = report_of(ring, "isend first", runner=run_lazily, world_size=3)
    assert "would wait" in report and "no device_id" in report


@lazy
def test_a_batched_send_never_meets_an_unbatched_recv():
    def mixed(world):
        dist.all_reduce(one(world))
        if world.rank:
            dist.recv(one(world), 0)
        else:
            wait_for(*dist.batch_isend_irecv([dist.P2POp(dist.isend, one(world), 1)]))

    assert "batch_isend_irecv on both sides" in report_of(mixed, runner=run_lazily)
    run(mixed)


@lazy
def test_a_first_batch_needs_the_whole_group():
    def two_of_three(world, is_first):
        if not is_first:
            dist.all_reduce(one(world))
        if world.rank < 2:
            call = dist.irecv if world.rank else dist.isend
            wait_for(*dist.batch_isend_irecv([dist.P2POp(call, one(world), 1 - world.rank)]))

    report = report_of(two_of_three, True, runner=run_lazily, world_size=3)
    assert "rank 2" in report and "all its ranks must take part" in report
    run_lazily(two_of_three, False, world_size=3)


@pytest.mark.parametrize(
    ("name", "is_bound", "version", "is_lazy", "has_pairs"),
    [
        ("nccl", False, "2.11.0+cu128", True, True),
        ("nccl", True, "2.14.1", False, False),
        ("nccl", False, "2.15.0a0+git", False, False),
        ("nccl-legacy", False, "2.16.0", True, True),
        ("nccl2", False, "2.14.0", False, False),
        ("nccl-lazy", True, "3.0.0", False, True),
    ],
)
def test_communicators_by_backend_and_version(name, is_bound, version, is_lazy, has_pairs):
    assert backends.nccl_communicators(name, is_bound, version) == (is_lazy, has_pairs)


# Two groups

BETWEEN = {
    "nothing": lambda work, x: None,
    "wait": lambda work, x: work.wait(),
    "item": lambda work, x: (work.wait(), x.item()),
    "synchronize": lambda work, x: torch.cuda.synchronize(),
}


def two_groups(world, between, is_opposite=True):
    groups = [dist.new_group(), dist.new_group()]
    first, second = groups[::-1] if world.rank and is_opposite else groups
    x, y = one(world), one(world)
    work = dist.all_reduce(x, group=first, async_op=True)
    BETWEEN[between](work, x)
    wait_for(dist.all_reduce(y, group=second, async_op=True), work)


@pytest.mark.parametrize("between", BETWEEN)
def test_two_groups_in_one_order(between):
    run(two_groups, between, False)


@pytest.mark.parametrize("between", [name for name in BETWEEN if name != "nothing"])
def test_two_groups_in_opposite_orders_with_a_wait_between(between):
    assert "one common order" in report_of(two_groups, between)


def test_opposite_orders_alone_give_one_warning():
    with pytest.warns(harness.HarnessWarning, match="opposite orders") as caught:
        run(lambda world: [two_groups(world, "nothing") for _ in range(2)])
    (warning,) = caught
    assert warning.filename == __file__
    assert "group A (0-1)" in str(warning.message) and "group B (0-1)" in str(warning.message)
    run(two_groups, "nothing", allow_hazards=["group-order"])


def test_three_groups_in_a_ring_of_which_no_two_are_opposite():
    def ring(world):
        groups = [dist.new_group([rank, (rank + 1) % 3]) for rank in range(3)]
        own = groups[world.rank], groups[world.rank - 1]
        wait_for(*[dist.all_reduce(one(world), group=group, async_op=True) for group in own])

    with pytest.warns(harness.CollectiveWarning, match="ranks 0-2 issue"):
        run(ring, world_size=3)


def test_threads_queue_on_the_communicator_that_they_share():
    def receive_in_a_thread(world, on_all_ranks):
        received, works = one(world), []

        def receive():
            torch.cuda.set_device(world.device)
            works.append(dist.irecv(received, 1 - world.rank))

        def send():
            works.append(dist.isend(one(world), 1 - world.rank))

        if world.rank and not on_all_ranks:
            send()
        (thread := threading.Thread(target=receive)).start()
        thread.join()
        if on_all_ranks or not world.rank:
            send()
        wait_for(*works)

    run(receive_in_a_thread, False)
    with pytest.raises(harness.Deadlock, match="would wait for each other"):
        run(receive_in_a_thread, True)


def test_threads_may_issue_in_any_order():
    def from_threads(world):
        groups = [dist.new_group(), dist.new_group()]
        works = []

        def reduce(group):
            torch.cuda.set_device(world.device)
            works.append(dist.all_reduce(one(world), group=group, async_op=True))

        for group in groups[::-1] if world.rank else groups:
            (thread := threading.Thread(target=reduce, args=(group,))).start()
            thread.join()
        wait_for(*works)

    run(from_threads)


def test_each_backend_of_a_group_has_an_order_of_its_own():
    def on_both(world):
        tensors = [torch.ones(3), one(world)]
        ordered = tensors[::-1] if world.rank else tensors
        wait_for(*[dist.all_reduce(tensor, async_op=True) for tensor in ordered])
        return [tensor.sum().item() for tensor in tensors]

    assert run(on_both, backend="cpu:gloo,cuda:nccl") == [[6, 2]] * 2


def test_a_call_on_one_backend_never_meets_one_on_the_other():
    def apart(world):
        dist.all_reduce(torch.ones(1, device=world.device if world.rank else "cpu"))

    report = report_of(apart, backend="cpu:gloo,cuda:nccl")
    assert "on group 0-1 (gloo)" in report and "on group 0-1 (nccl)" in report


# Streams and the host


def through_a_wait(world, after_the_wait):
    """Rank 0's send needs rank 2's, which follows the all_reduce. So that must not wait for it."""
    ends, x, y = dist.new_group([0, 2]), one(world), one(world)
    if world.rank == 0:
        sending = dist.isend(x, 1)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            sending.wait(*[datetime.timedelta(minutes=1)] * (after_the_wait == "a timed wait"))
            if step := ON_THAT_STREAM.get(after_the_wait):
                step(torch.ones(1, device=world.device))
        if step := ON_THE_MAIN_STREAM.get(after_the_wait):
            step(side)
        dist.all_reduce(y, group=ends)
    elif world.rank == 1:
        wait_for(dist.irecv(x, 2), dist.irecv(y, 0))
    else:
        dist.all_reduce(y, group=ends)
        dist.send(x, 1)
    torch.cuda.synchronize()


ON_THAT_STREAM = {
    "item": torch.Tensor.item,
    "a download": torch.Tensor.cpu,
    "an upload": lambda x: x.copy_(torch.ones(1)),
    "a non_blocking download": lambda x: x.to("cpu", non_blocking=True),
    "a conversion": torch.Tensor.half,
}
ON_THE_MAIN_STREAM = {
    "wait_stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "Stream.synchronize": lambda side: side.synchronize(),
    "Event.synchronize": lambda side: side.record_event().synchronize(),
    "cuda.synchronize": lambda side: torch.cuda.synchronize(),
    "query": lambda side: side.query(),
    "item on another stream": lambda side: torch.ones(1, device="cuda").item(),
}
HARMLESS = ["a non_blocking download", "a conversion", "query", "item on another stream"]


@pytest.mark.parametrize(
    "step", sorted({"a timed wait", *ON_THAT_STREAM, *ON_THE_MAIN_STREAM}.difference(HARMLESS))
)
def test_a_cycle_through_a_wait(step):
    report = report_of(through_a_wait, step, world_size=3)
    assert "ranks 0-2 may wait" in report and "wait()" in report


@pytest.mark.parametrize("step", HARMLESS)
def test_a_wait_on_another_stream_holds_nothing_back(step):
    run(through_a_wait, step, world_size=3)


def test_the_waits_of_verify_are_not_the_program_s():
    run(through_a_wait, "query", world_size=3, verify=True)


def test_a_hang_in_synchronize_says_so():
    assert "On ranks 0-1, that is inside synchronize()" in report_of(two_groups, "synchronize")


def test_a_hang_behind_a_message_names_that_message():
    def reduce_between(world):
        receiving = dist.irecv(one(world), 1 - world.rank)
        dist.all_reduce(one(world))
        wait_for(dist.isend(one(world), 1 - world.rank), receiving)

    report = report_of(reduce_between)
    assert "recv float32[1]" in report and "batch_isend_irecv" in report
    assert "allow_hazards=['p2p-order']" in report
    run(reduce_between, allow_hazards=["p2p-order"])


# On hardware


def test_on_hardware_a_cycle_is_reported_while_the_ranks_hang():
    """With gloo in NCCL's role. It shows the logic, and not NCCL's own part."""

    def hang(world):
        backends.GLOO = dataclasses.replace(backends.GLOO, keeps_order=True)
        if world.rank < 2:
            dist.irecv(one(world), 1 - world.rank)
        time.sleep(600)  # as in a call that connects to the peer, or in item()

    report = report_of(hang, device="cpu", fresh=True)
    assert "would wait" in report and "(its later calls)" in report


def test_an_expected_timeout_is_no_cycle(searched):
    def expect_timeout(world):
        work = dist.irecv(one(world), 1 - world.rank)
        while not searched.exists():
            time.sleep(0.05)
        with pytest.raises(RuntimeError):
            work.wait(datetime.timedelta(seconds=0.1))

    run(expect_timeout)
