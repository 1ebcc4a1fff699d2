"""The layout of the closing table. tests/tracing has it from real runs."""

from harness import gpu_models
from harness.cli.figures import GpuUse
from harness.cli.in_command import table
from harness.cli.in_command.summary import Rank, Summary

GIB = 2**30


def rank(number, gpu, size, **others):
    return Rank(number, {gpu: GpuUse("train.py:1", size * GIB, size * GIB)}, **others)


def summary(ranks, capacity=10):
    model = gpu_models.chosen(None, capacity * GIB)
    peaks = {gpu: use.total for each in ranks for gpu, use in each.gpus.items()}
    return Summary(model, ranks, peaks, [], None, None, [], 1, None)


def rows(ranks):
    return [" ".join(line.split()) for line in table.describe(summary(ranks)).splitlines()[2:]]


def test_many_equal_ranks_share_a_row():
    ranks = [rank(each, each, 1 + (each == 0), calls=1000, nbytes=GIB) for each in range(64)]
    assert rows([*ranks, rank(None, 1, 1)]) == [
        "0 0 2.00 GiB 2.00 GiB 2.00 GiB (20%) 1,000 1.00 GiB",
        "1-63 1-63 1.00 GiB 1.00 GiB 1.00 GiB (10%) 1,000 1.00 GiB",
        "- 1 1.00 GiB 1.00 GiB 1.00 GiB (10%) 0 0 bytes",
    ]
    assert len(rows(ranks[:16])) == 16


def test_ranks_that_fit_a_shared_gpu_only_alone_are_named():
    shared = [rank(each, 0, 3) for each in range(2)]
    warning = "GPU 0 may not fit: the peaks of ranks 0-1 on it add up to 6.00 GiB"
    assert warning in table.describe(summary(shared, 5))
    assert "may not fit" not in table.describe(summary(shared, 6))
    assert (summary(shared, 5).fits, summary(shared, 6).fits) == (False, True)


def test_ranks_that_did_nothing_get_no_table():
    assert summary([Rank(0), Rank(1)]).is_empty
    assert not (refused := summary([Rank(None, refusals=1)])).is_empty
    assert "Ran out of memory: a process that is no rank" in table.describe(refused)
