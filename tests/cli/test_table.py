"""The layout of the closing table. tests/tracing has it from real runs."""

from harness.cli.figures import Figures
from harness.cli.in_command import table

MIB = 2**20


def rows(processes, capacity=None):
    return [line.split() for line in table.describe(processes, capacity).splitlines()[2:-1]]


def test_many_equal_ranks_share_a_row():
    ranks = [Figures(rank, {rank: MIB * (1 + (rank == 0))}, 1000, MIB) for rank in range(64)]
    assert rows([Figures(None, {0: MIB}), *ranks[::-1]]) == [
        ["0", "0", "2.00", "MiB", "1,000", "1.00", "MiB"],
        ["1-63", "1-63", "1.00", "MiB", "1,000", "1.00", "MiB"],
        ["-", "0", "1.00", "MiB", "0", "0", "bytes"],
    ]
    assert len(rows(ranks[:16])) == 16


def test_ranks_that_fit_a_shared_gpu_only_alone_are_named():
    shared = [Figures(rank, {0: 3 * MIB}) for rank in range(2)]
    warning = "GPU 0 may not fit: the peaks of ranks 0-1 on it add up to 6.00 MiB"
    assert warning in table.describe(shared, 5 * MIB)
    assert "may not fit" not in table.describe(shared, 6 * MIB)


def test_ranks_that_did_nothing_get_no_table():
    assert table.describe([Figures(0), Figures(1)], MIB) is None
    assert "Ran out of memory: a process that is no rank" in table.describe(
        [Figures(refusals=1)], MIB
    )
