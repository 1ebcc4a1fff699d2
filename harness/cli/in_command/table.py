"""The closing table: each rank's peak memory and its collectives."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from harness._util import sizes
from harness._util.text import name_ranks, spans
from harness.cli.figures import Figures

_HEADINGS = ("rank", "GPU", "peak memory", "collectives", "their bytes")
_MOST_UNMERGED = 16


class _Row(NamedTuple):
    rank: int | None
    gpu: int | None
    figures: tuple[str, str, str]


def describe(processes: Iterable[Figures], capacity: int | None) -> str | None:
    """Write the table. None if no process has used a GPU or made a collective call."""
    ranks = _by_rank(processes)
    if not any(each.peaks or each.calls or each.refusals for each in ranks):
        return None
    rows = [row for each in ranks for row in _rows_of(each, capacity)]
    runs: Iterable[list[_Row]] = ([row] for row in rows)
    if len(rows) > _MOST_UNMERGED:
        alike = itertools.groupby(rows, lambda row: (row.rank is None, row.figures))
        runs = (list(run) for _, run in alike)
    cells = [
        (_list(row.rank for row in run), _list(row.gpu for row in run), *run[0].figures)
        for run in runs
    ]
    size = "" if capacity is None else f" of {sizes.show(capacity)} each"
    lines = [
        f"used on the GPUs{size}:",
        *_align([_HEADINGS, *cells]),
        *_refusals(ranks),
        *([] if capacity is None else _overbooked(ranks, capacity)),
        f"  Not counted: {sizes.NOT_COUNTED}.",
    ]
    return "\n".join(lines)


def _by_rank(processes: Iterable[Figures]) -> list[Figures]:
    """Merge the processes' figures by rank.

    A test suite has many jobs. A rank gets the highest of its peaks, and all of its calls.
    """
    merged: dict[int | None, Figures] = {}
    for process in processes:
        total = merged.setdefault(process.rank, Figures(process.rank))
        total.calls += process.calls
        total.nbytes += process.nbytes
        total.refusals += process.refusals
        for gpu, peak in process.peaks.items():
            total.peaks[gpu] = max(peak, total.peaks.get(gpu, 0))
    return sorted(merged.values(), key=lambda each: (each.rank is None, each.rank))


def _rows_of(rank: Figures, capacity: int | None) -> Iterator[_Row]:
    traffic = f"{rank.calls:,}", sizes.show(rank.nbytes)
    peaks: Sequence[tuple[int | None, int]] = sorted(rank.peaks.items())
    for gpu, peak in peaks or [(None, 0)]:
        share = "" if capacity is None else f" ({peak / capacity:.0%})"
        yield _Row(rank.rank, gpu, (sizes.show(peak) + share, *traffic))
        traffic = "", ""


def _refusals(ranks: Sequence[Figures]) -> Iterator[str]:
    """Name the ranks that ran out of memory, or a peak well under the size would read as a fit."""
    refused = [each.rank for each in ranks if each.refusals]
    names = [name_ranks(numbers)] if (numbers := [r for r in refused if r is not None]) else []
    names += ["a process that is no rank"] * (None in refused)
    if names:
        yield f"  Ran out of memory: {', and '.join(names)}. A peak leaves out what was refused."


def _overbooked(ranks: Sequence[Figures], capacity: int) -> Iterator[str]:
    users: dict[int, dict[int, int]] = collections.defaultdict(dict)
    for each in ranks:
        for gpu, peak in each.peaks.items():
            if each.rank is not None:
                users[gpu][each.rank] = peak
    for gpu, peaks in sorted(users.items()):
        if len(peaks) > 1 and (total := sum(peaks.values())) > capacity:
            yield (
                f"  GPU {gpu} may not fit: the peaks of {name_ranks(peaks)} on it add up to "
                f"{sizes.show(total)}, and each process was held to its size alone."
            )


def _list(numbers: Iterable[int | None]) -> str:
    return spans({number for number in numbers if number is not None}) or "-"


def _align(lines: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell.rjust(width) for cell, width in zip(line, widths, strict=True))
        yield f"  {'  '.join(cells)}".rstrip()
