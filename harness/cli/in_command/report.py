"""The file of ``--report``: the closing table as JSON. docs/memory.md describes the format."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from harness.cli.in_command.summary import Rank, Summary
from harness.sim.memory.breakdown import ESTIMATES, Breakdown

VERSION = 1
START = '{\n  "format": "harness-sim report",'


def write(path: str, summary: Summary, command: Sequence[str], status: int) -> None:
    model, sample = summary.model, summary.sample
    report = {
        "format": "harness-sim report",
        "version": VERSION,
        "command": list(command),
        "exit_status": status if status >= 0 else 128 - status,
        "fits": summary.fits,
        "cut_short": summary.cut_short,
        "gpu_model": model.name,
        "gpu_memory": model.memory,
        "counts_only_tensors": model.counts_only_tensors,
        "shapes_only": summary.routing is not None,
        "routing": summary.routing,
        "stand_ins_read": [read._asdict() for read in summary.reads],
        "world_size": sample and sample.world_size,
        "ranks_run": sample and list(sample.ranks),
        "not_checked": [] if sample is None else [*sample.not_checked()],
        "estimates": [*map(_key, (*ESTIMATES, "workspaces"))],
        "gpus": [{"gpu": gpu, "peak_total": peak} for gpu, peak in summary.gpu_peaks.items()],
        "ranks": [*map(_of_rank, summary.ranks)],
        "syncs": None if summary.syncs is None else [s._asdict() for s in summary.syncs],
        "on_other_ranks_gpus": [visit._asdict() for visit in summary.visits],
    }
    Path(path).write_text(json.dumps(report, indent=2) + "\n")


def _of_rank(rank: Rank) -> dict[str, object]:
    return {
        "rank": rank.number,
        "node": rank.node,
        "collectives": rank.calls,
        "collective_bytes": rank.nbytes,
        "collective_bytes_between_nodes": rank.bytes_between_nodes,
        "out_of_memory_errors": rank.refusals,
        "peak_host_bytes": rank.host_bytes,
        "gpus": [
            {
                "gpu": gpu,
                "peak_allocated": use.allocated,
                "peak_reserved": use.reserved,
                "peak_total": use.total,
                **_of_breakdown(rank.breakdowns.get(gpu, Breakdown({}, []))),
            }
            for gpu, use in sorted(rank.gpus.items())
        ],
    }


def _of_breakdown(split: Breakdown) -> dict[str, object]:
    return {
        "parts": {_key(part): nbytes for part, nbytes in split.parts.items()},
        "lines": [*map(dataclasses.asdict, split.lines)],
        "is_upper_bound": split.is_upper_bound,
    }


def _key(part: str) -> str:
    return part.lower().replace(" ", "_")
