"""Two ways to overlap work on a GPU, each with the bug that shows there once in a thousand runs.

Run it with: pytest examples/stream_races
"""

import pytest
import torch
import torch.distributed as dist

import harness


def prefetched(batches, fixed):
    """Uploads each batch on a side stream, while the one before it is in use."""
    side = torch.cuda.Stream()
    for batch in batches:
        with torch.cuda.stream(side):
            uploaded = batch.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        if fixed:  # or the next upload may get this memory while the model still reads it
            uploaded.record_stream(torch.cuda.current_stream())
        yield uploaded


def prefetching(world, fixed):
    batches = [torch.full((4,), float(number)).pin_memory() for number in range(3)]
    total = sum(batch.sum() for batch in prefetched(batches, fixed))
    assert total.item() == 12


def overlapped_all_reduce(world, fixed):
    gradients = [torch.ones(4, device=world.device) for _ in range(3)]
    works = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
    for work in works if fixed else works[:-1]:
        work.wait()
    assert torch.cat(gradients).sum().item() == 12 * world.size


FIXES = {prefetching: "record_stream", overlapped_all_reduce: r"wait\(\)"}
each_program = pytest.mark.parametrize("program", FIXES, ids=lambda program: program.__name__)


@each_program
def test_the_bug_fails_on_the_first_run(program):
    with pytest.raises(harness.StreamRace, match=FIXES[program]):
        harness.run(program, False, device="simcuda")


@each_program
@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_the_fix_passes(world, program):
    program(world, fixed=True)
