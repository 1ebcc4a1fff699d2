"""A ``query()`` or ``is_completed()`` can be false, and only a true one orders the work."""

import pytest
import torch
import torch.distributed as dist
from torch import cuda

import harness

pytestmark = pytest.mark.ranks(2, device="simcuda")


def reduced():
    return dist.all_reduce(torch.ones(1, device="cuda"), async_op=True).is_completed


POLLS = {
    "event": lambda: cuda.current_stream().record_event().query,
    "stream": lambda: cuda.current_stream().query,
    "work": reduced,
}


@pytest.mark.parametrize("name", POLLS)
def test_one_question_is_no_wait(world, name):
    for _ in range(2):
        host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
        has_ended = POLLS[name]()
        assert not has_ended()
        with pytest.raises(harness.StreamRace):
            host.tolist()
        cuda.synchronize()


@pytest.mark.parametrize("name", POLLS)
def test_a_loop_of_questions_is_one(world, name):
    host = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    has_ended = POLLS[name]()
    while not has_ended():
        torch.ones(1, device="cuda")  # which gives the stream more to do
    assert host.tolist() == [1, 1]


@pytest.mark.parametrize("name", POLLS)
def test_the_answer_is_true_after_a_wait(world, name):
    has_ended = POLLS[name]()
    cuda.synchronize()
    assert has_ended()


def test_events_are_timed_only_once_they_have_ended(world):
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    start.record()
    torch.ones(1, device="cuda")
    end.record()
    start.synchronize()
    with pytest.raises(RuntimeError, match="Both events must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0
