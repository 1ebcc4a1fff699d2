"""What a user sees of a race, and that nothing but the options makes it go away."""

import contextlib
import weakref

import pytest
import torch
from torch import cuda

import harness


def race(world=None):
    tensor = torch.ones(4, device="cuda")
    with cuda.stream(cuda.Stream()):
        return tensor.sum().item()


def in_a_try_block(world):
    with contextlib.suppress(Exception):
        race()


def in_a_hook(world):
    weight = torch.ones(1, device="cuda", requires_grad=True)
    weight.register_hook(lambda gradient: gradient * race())
    weight.sum().backward()


def in_a_finalizer(world):
    weakref.finalize(torch.ones(1), race)


def in_a_callback(world):
    work = torch.distributed.all_reduce(torch.ones(1, device="cuda"), async_op=True)
    work.get_future().add_done_callback(race)
    cuda.synchronize()


def before_a_skip(world):
    in_a_try_block(world)
    pytest.skip("too late")


def in_the_last_statement(world):
    tensor, side = torch.ones(4, device="cuda"), cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        tensor.sum()
    del tensor
    torch.ones(4, device="cuda")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "body",
    [
        in_a_try_block,
        in_a_hook,
        in_a_finalizer,
        in_a_callback,
        before_a_skip,
        in_the_last_statement,
    ],
)
def test_a_race_fails_wherever_it_is(body):
    with pytest.raises(harness.StreamRace):
        harness.run(body, world_size=1, device="simcuda")


@pytest.mark.parametrize(
    "options",
    [{"allow_hazards": ["stream-race"]}, {"verify": False}],
    ids=["allowed", "unverified"],
)
def test_turning_it_off(options):
    assert harness.run(race, world_size=1, device="simcuda", **options) == [4]


def test_allowing_one_rule_leaves_the_others():
    with pytest.raises(harness.StreamRace, match="record_stream"):
        harness.run(
            in_the_last_statement, world_size=1, device="simcuda", allow_hazards=["stream-race"]
        )


def test_the_report_and_the_next_test(pytester):
    pytester.makepyfile(
        test_it="""
        import pytest, torch

        @pytest.mark.ranks(1, device="simcuda")
        @pytest.mark.parametrize("waits", [False, True])
        def test_it(world, waits):
            total = torch.zeros(4, device="cuda")
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                total.add_(1)
            if waits:
                torch.cuda.current_stream().wait_stream(side)
            total.sum()
        """
    )
    result = pytester.runpytest()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "E*StreamRace: two streams use the same memory*",
            "E*1. add_ writes it on stream 0x* of cuda:0, at *test_it.py:10",
            "E*total.add_(1)",
            "E*2. sum reads it on the default stream of cuda:0, at *test_it.py:13",
            "E*total.sum()",
            "E*The tensor was made by zeros, at *test_it.py:6",
            "E*second.wait_stream(first)*",
        ]
    )
