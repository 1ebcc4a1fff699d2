"""The closing table: each rank's peak memory and its collectives, and what the peak consists of."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from harness._util.sizes import show
from harness._util.text import name_ranks, ranks_by_value, spans
from harness.cli.in_command.summary import Rank, Summary, Sync

_HEADINGS = ("rank", "GPU", "allocated", "reserved", "whole GPU", "collectives")
_MOST_UNMERGED = 16


class _Row(NamedTuple):
    rank: int | None
    gpu: int | None
    figures: tuple[str, ...]


def describe(summary: Summary) -> str:
    rows = [row for each in summary.ranks for row in _rows_of(each, summary)]
    runs: Iterable[list[_Row]] = ([row] for row in rows)
    if len(rows) > _MOST_UNMERGED:
        alike = itertools.groupby(rows, lambda row: (row.rank is None, row.figures))
        runs = (list(run) for _, run in alike)
    cells = [
        (_list(row.rank for row in run), _list(row.gpu for row in run), *run[0].figures)
        for run in runs
    ]
    model = summary.model
    traffic = ["their bytes"] if summary.nodes == 1 else ["within nodes", "between nodes", "node"]
    lines = [*_align([(*_HEADINGS, *traffic), *cells]), *_highest_peak(summary)]
    lines += [*_shapes_only(summary), *_notes(summary)]
    first = f"used on the GPUs ({model.name}, {show(model.memory)} each):"
    return "\n  ".join([first, *lines])


def describe_syncs(syncs: Sequence[Sync]) -> str:
    if not syncs:
        return "the host never waited for a GPU."
    counts = [("start-up", "later"), *((f"{s.in_start_up:,}", f"{s.later:,}") for s in syncs)]
    width = max(len(sync.op) for sync in syncs)
    places = [("op", "at"), *((sync.op, sync.line) for sync in syncs)]
    rows = zip(_align(counts), places, strict=True)
    first = "the host waited for a GPU here. Start-up ends with the first optimizer step:"
    return "\n  ".join([first, *(f"{row}  {op:{width}}  {line}" for row, (op, line) in rows)])


def _rows_of(rank: Rank, summary: Summary) -> Iterator[_Row]:
    traffic = [f"{rank.calls:,}", show(rank.nbytes - rank.bytes_between_nodes)]
    if summary.nodes > 1:
        traffic += [show(rank.bytes_between_nodes), "-" if rank.number is None else str(rank.node)]
    if not rank.gpus:
        yield _Row(rank.number, None, ("", "", "", *traffic))
    for gpu, use in sorted(rank.gpus.items()):
        whole = summary.gpu_peaks[gpu]
        share = f"{show(whole)} ({whole / summary.model.memory:.0%})"
        yield _Row(rank.number, gpu, (show(use.allocated), show(use.reserved), share, *traffic))
        traffic = [""] * len(traffic)


def _highest_peak(summary: Summary) -> Iterator[str]:
    peaks = [(rank, gpu) for rank in summary.ranks for gpu in rank.breakdowns]
    if not peaks:
        return
    rank, gpu = max(peaks, key=lambda peak: peak[0].gpus[peak[1]].total)
    if (split := rank.breakdowns[gpu]).lines:
        who = "a process that is no rank" if rank.number is None else f"rank {rank.number}"
        yield f"The highest peak, of {who} on GPU {gpu}:"
        yield from split.describe_parts()
        yield "Its largest tensors, by the line that made them:"
        yield from split.describe_lines()


def _shapes_only(summary: Summary) -> Iterator[str]:
    if on_host := [each.host_bytes for each in summary.ranks if each.host_bytes]:
        yield (
            f"On the host, big tensors would take up to {show(max(on_host))} in one process, and "
            f"{show(sum(on_host))} in all."
        )
    if summary.reads:
        yield "Big tensors had no values. These lines read a stand-in for one:"
    for read in summary.reads:
        yield f"  {read.line}: {read.how}" + ", which may have decided a shape" * read.decides_shape
    if any(read.decides_shape for read in summary.reads) and summary.routing == "balanced":
        yield "Choices by score, such as a router's, were balanced. Try --routing worst too."


def _notes(summary: Summary) -> Iterator[str]:
    """Say what makes a peak well under the size no proof of a fit."""
    refused = [each.number for each in summary.ranks if each.refusals]
    names = [name_ranks(numbers)] if (numbers := [r for r in refused if r is not None]) else []
    names += ["a process that is no rank"] * (None in refused)
    if names:
        yield f"Ran out of memory: {', and '.join(names)}. A peak leaves out what was refused."
    yield from _visits(summary)
    for gpu, peaks in summary.overbooked():
        yield (
            f"GPU {gpu} may not fit: the peaks of {name_ranks(peaks)} on it add up to "
            f"{show(sum(peaks.values()))}, though here they came at different times."
        )
    if summary.cut_short:
        yield f"The run was cut short: {summary.cut_short}. A whole run may need more."
    if summary.model.counts_only_tensors:
        yield "A size under 4 GiB counts tensors alone: no context, NCCL or fragmentation."


def _visits(summary: Summary) -> Iterator[str]:
    for gpu in sorted({visit.gpu for visit in summary.visits}):
        texts = {}
        for visit in (each for each in summary.visits if each.gpu == gpu):
            text = f"a context on GPU {gpu}, which is that of {name_ranks(visit.owners)}, from "
            text += visit.first_line
            if visit.allocated:
                text += f", and {show(visit.allocated)} of tensors there"
                text += f", most from {visit.largest_line}" * bool(visit.largest_line)
            texts[visit.rank] = text
        for text, ranks in ranks_by_value(texts).items():
            yield f"On another rank's GPU: {name_ranks(ranks)} had {text}."
    if summary.visits:
        yield "Call torch.cuda.set_device first, and give torch.load a map_location."


def _list(numbers: Iterable[int | None]) -> str:
    return spans({number for number in numbers if number is not None}) or "-"


def _align(lines: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(
            cell.rjust(width) for cell, width in zip(line, widths, strict=True)
        ).rstrip()
