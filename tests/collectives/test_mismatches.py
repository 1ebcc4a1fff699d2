"""Members that disagree are named, and their twins that agree pass."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed import ReduceOp

import harness
from harness.collectives.in_rank import arguments


def ones(world, *shape, **options):
    return torch.ones(shape, device=world.device, **options)


def splits(world, odd):
    sent = [2, 1] if odd else [1, 2]
    dist.all_to_all_single(
        ones(world, 2 + 2 * world.rank), ones(world, 3), [world.rank + 1] * 2, sent
    )


def send_and_receive(world, odd):
    (dist.recv if world.rank else dist.send)(ones(world, 3 - odd), 1 - world.rank)


def buckets(world, odd):
    works = [dist.all_reduce(ones(world, n), async_op=True) for n in ((6, 2) if odd else (2, 6))]
    for work in works:
        work.wait()


def compiled(world, odd):
    def step(x):
        return funcol.all_reduce(x, "max" if odd else "sum", dist.group.WORLD) + 1

    torch.compile(step, backend="aot_eager", fullgraph=True)(ones(world, 2))


def ddp_of_unequal_models(world, odd):
    torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(2, 2, device=world.device, dtype=torch.double if odd else None)
    )


# Each takes ``odd``, which is true on the one rank that differs.
CASES = {
    "collective": (
        "collective",
        lambda w, odd: dist.broadcast(ones(w, 2), 0) if odd else dist.all_reduce(ones(w, 2)),
    ),
    "dtype": (
        "dtype",
        lambda w, odd: dist.all_reduce(ones(w, 2, dtype=torch.int32 if odd else None)),
    ),
    "size": ("shape", lambda w, odd: dist.all_reduce(ones(w, 2 + odd))),
    "op": (
        "reduce op",
        lambda w, odd: dist.all_reduce(ones(w, 2), ReduceOp.MAX if odd else ReduceOp.SUM),
    ),
    "root": ("root", lambda w, odd: dist.broadcast(ones(w, 2), int(odd))),
    "splits": ("split sizes", splits),
    "transposed": (
        "memory layout",
        lambda w, odd: dist.all_reduce(ones(w, 2, 2).T if odd else ones(w, 2, 2)),
    ),
    "channels last": (
        "memory layout",
        lambda w, odd: dist.all_reduce(
            ones(w, 1, 2, 2, 2).to(
                memory_format=torch.channels_last if odd else torch.contiguous_format
            )
        ),
    ),
    "send": ("shape", send_and_receive),
    "buckets in opposite order": ("shape", buckets),
    "coalesced": (
        "shape",
        lambda w, odd: (
            funcol.all_reduce_coalesced([ones(w, 1), ones(w, 2 + odd)], "sum", w.mesh())[0] + 1
        ),
    ),
    "compiled": ("reduce op", compiled),
    "from C++": ("dtype", ddp_of_unequal_models),
    "new_group": ("group's ranks", lambda w, odd: bool(dist.new_group([int(odd)]))),
}


@pytest.mark.parametrize("device", ["cpu", "simcuda"])
@pytest.mark.parametrize("case", CASES)
def test_a_disagreement_is_named_and_its_twin_passes(case, device):
    subject, program = CASES[case]
    harness.run(lambda world: program(world, False) is None, device=device)
    with pytest.raises(harness.CollectiveMismatch, match=f"disagree on the {subject}") as caught:
        harness.run(lambda world: program(world, world.rank == 1) is None, device=device)
    assert "test_mismatches.py:" in str(caught.value)


def test_the_report_and_the_next_test(suite):
    result = suite(
        """
        @pytest.mark.ranks(4)
        def test_a(world):
            if world.rank == 0: dist.barrier()
            else: dist.barrier()
            if world.rank == 2: dist.broadcast(torch.ones(3), 0)
            else: dist.all_reduce(torch.ones(3))

        @pytest.mark.ranks(4)
        def test_next(): dist.barrier()
        """
    )
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.re_match_lines(
        [
            r"E .*CollectiveMismatch: ranks 0-3 disagree on the collective, at their call 2:",
            r"E +0-1, 3 +all_reduce sum float32\[3\] +test_it.py:11",
            r"E +2 +broadcast float32\[3\] root=0 +test_it.py:10",
            r"E +The last calls that they agreed on:",
            r"E +0 +1: barrier +test_it.py:8",
            r"E +1-3 +1: barrier +test_it.py:9",
        ]
    )


def test_user_code_cannot_swallow_a_mismatch():
    def swallow(world):
        try:
            dist.all_reduce(torch.ones(1 + world.rank))
        except BaseException:
            return

    with pytest.raises(harness.CollectiveMismatch):
        harness.run(swallow)


def test_an_exception_that_leads_to_a_mismatch_is_the_root_cause():
    def fail_then_clean_up(world, slow_rank):
        time.sleep(0.1 * (world.rank == slow_rank))
        try:
            dist.all_reduce(torch.ones(1 // (1 - world.rank)))
        finally:
            dist.barrier()

    for slow_rank in (0, 1):
        with pytest.raises(ZeroDivisionError) as caught:
            harness.run(fail_then_clean_up, slow_rank)
        assert "Also CollectiveMismatch" in "".join(caught.value.__notes__)


def test_equal_counts_in_other_shapes_are_a_warning():
    def reduce(world):
        x = torch.ones((2, 3) if world.rank else (6,))
        dist.all_reduce(x)
        return x.sum().item()

    with pytest.warns(harness.CollectiveWarning, match=r"float32\[2, 3\] and float32\[6\]") as seen:
        assert harness.run(reduce) == [12, 12]
    assert [warning.filename for warning in seen] == [__file__]


def test_one_element_may_have_any_shape():
    def reduce(world):
        dist.all_reduce(x := torch.ones([1] * world.rank))
        return x.item()

    assert harness.run(reduce) == [2, 2]  # warnings are errors here


def test_different_lines_are_legal_unless_forbidden():
    def branch(world):
        if world.rank:
            return dist.barrier()
        return dist.barrier()

    harness.run(branch)
    harness.run(lambda world: dist.barrier(), same_line=True)
    with pytest.raises(harness.CollectiveMismatch, match="calling line"):
        harness.run(branch, same_line=True)


def test_verify_false_turns_the_checks_off():
    def garbage(world):
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if world.rank else None))
        dist.broadcast(torch.ones(3, 3)[:, 0], 0)
        return "passed"

    assert harness.run(garbage, verify=False) == ["passed"] * 2


@pytest.mark.ranks(2)
def test_a_call_that_the_backend_refuses_does_not_count(world):
    if world.rank == 0:
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([ones(world, 1) for _ in range(3)], ones(world, 1))
    world.gather(None)
    dist.barrier()


def test_a_rank_far_ahead_is_still_compared():
    def run_ahead(world, bad):
        if world.rank:
            world.gather(None)
        sizes = [1 + (bad and world.rank and step == 7) for step in range(300)]
        works = [dist.all_reduce(torch.ones(n), async_op=True) for n in sizes]
        if not world.rank:
            world.gather(None)
        return all(work.wait() for work in works)

    assert harness.run(run_ahead, False) == [True, True]
    with pytest.raises(harness.CollectiveMismatch, match="at their call 8"):
        harness.run(run_ahead, True)


@pytest.mark.thorough
def test_the_ledger_is_bounded_and_still_right_after_it_wraps():
    def long_run(world):
        x = torch.zeros(1)
        for _ in range(12_000):
            dist.all_reduce(x)
        dist.all_reduce(torch.ones(1 + world.rank))

    with pytest.raises(harness.CollectiveMismatch, match=r"(?s)call 12001.*12000: all_reduce"):
        harness.run(long_run)


def test_a_crash_report_ends_with_the_ranks_last_calls():
    def crash(world):
        dist.broadcast(torch.ones(5), 1)
        if world.rank:
            os.abort()

    with pytest.raises(harness.RankCrash) as caught:
        harness.run(crash)
    assert "broadcast float32[5] root=1" in "\n".join(caught.value.__notes__)


def test_every_op_of_this_torch_is_understood():
    assert set(arguments.communicating_ops()) - set(arguments.SIGNATURES) == set()


@pytest.mark.parametrize("sent", [torch.ones(2, dtype=torch.int32), torch.ones(1)], ids=str)
def test_a_recv_from_any_source_is_compared_once_it_has_ended(sent):
    def exchange(world, tensor):
        dist.send(tensor, 0) if world.rank else dist.recv(torch.ones(2))

    harness.run(exchange, torch.ones(2), verify=True)
    with pytest.raises(harness.CollectiveMismatch, match=r"disagree on the (dtype|shape)"):
        harness.run(exchange, sent)
