"""What a run has used, put together from its processes' figures. The table and report show it."""

import collections
import dataclasses
import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from harness._util.text import name_ranks
from harness.cli import figures
from harness.cli.figures import Figures, GpuUse
from harness.cli.in_command.some_ranks import Sample
from harness.cli.settings import Settings
from harness.gpu_models import GpuModel
from harness.sim.memory.breakdown import Breakdown


@dataclasses.dataclass
class Rank:
    """A test suite has many jobs. A rank gets the highest of its peaks, and all of its calls."""

    number: int | None  # None for the processes that are no ranks
    gpus: dict[int, GpuUse] = dataclasses.field(default_factory=dict)
    breakdowns: dict[int, Breakdown] = dataclasses.field(default_factory=dict)
    calls: int = 0
    nbytes: int = 0
    refusals: int = 0
    host_bytes: int = 0
    node: int = 0
    bytes_between_nodes: int = 0  # of ``nbytes``


class Visit(NamedTuple):
    """A rank's use of a GPU that is another rank's."""

    rank: int
    gpu: int
    owners: list[int]
    allocated: int
    first_line: str
    largest_line: str | None  # that has made tensors there


class Read(NamedTuple):
    """A line at which the program has read a stand-in."""

    line: str
    how: str
    decides_shape: bool


class Sync(NamedTuple):
    """A line at which the host has waited for a GPU, with the highest counts of any rank."""

    line: str
    op: str
    in_start_up: int
    later: int


@dataclasses.dataclass(frozen=True)
class Summary:
    """The whole run."""

    model: GpuModel
    ranks: list[Rank]
    gpu_peaks: dict[int, int]  # the most that all processes have held at one time
    visits: list[Visit]
    cut_short: str | None  # why the run may not have reached its peak
    routing: str | None  # None unless the run was under --shapes-only
    reads: list[Read]
    nodes: int
    syncs: list[Sync] | None  # None unless they were counted
    sample: Sample | None = None  # under --world-size

    @property
    def is_empty(self) -> bool:
        return not any(
            each.gpus or each.calls or each.refusals or each.host_bytes for each in self.ranks
        )

    @property
    def fits(self) -> bool | None:
        """None if the run does not tell."""
        if any(each.refusals for each in self.ranks) or any(self.overbooked()):
            return False
        return None if self.cut_short or self.is_empty else True

    def overbooked(self) -> Iterator[tuple[int, dict[int, int]]]:
        """Find the GPUs on which the ranks' peaks fit only because they came at different times."""
        for gpu in self.gpu_peaks:
            users = (each for each in self.ranks if gpu in each.gpus)
            peaks = {r.number: r.gpus[gpu].total for r in users if r.number is not None}
            if len(peaks) > 1 and sum(peaks.values()) > self.model.memory:
                yield gpu, peaks


def summarise(settings: Settings, status: int, has_job_faults: bool) -> Summary:
    processes = list(figures.found_in(settings.figures_folder))
    slots = sorted({slot for each in processes for slot in each.gpus})
    return Summary(
        settings.gpu,
        _by_rank(processes, settings),
        {slot: settings.shared_gpus().peak(slot) for slot in slots},
        _visits([each for each in processes if each.rank is not None and each.gpus]),
        _why_cut_short(processes, status, has_job_faults),
        settings.routing if settings.shapes_only else None,
        _reads(processes),
        settings.nodes,
        _syncs(processes) if settings.syncs else None,
        Sample.of(settings, processes),
    )


def _syncs(processes: Iterable[Figures]) -> list[Sync]:
    most: dict[tuple[str, str], list[int]] = {}
    for process in processes:
        for place, counts in process.details.syncs.items():
            most[place] = [*map(max, counts, most.get(place, counts))]
    syncs = sorted(Sync(*place, *counts) for place, counts in most.items())
    return sorted(syncs, key=lambda sync: (-sync.later, -sync.in_start_up))


def _reads(processes: Iterable[Figures]) -> list[Read]:
    """List them with those first that may have decided a shape."""
    found = sorted(item for process in processes for item in process.details.reads.items())
    reads = [Read(*place, decides) for place, decides in dict(found).items()]
    return sorted(reads, key=lambda read: not read.decides_shape)


def _by_rank(processes: Sequence[Figures], settings: Settings) -> list[Rank]:
    nodes = {process.rank: process.node for process in processes}
    nodes |= {rank: rank // settings.gpus for rank in range(settings.world_size or 0)}
    merged: dict[int | None, Rank] = {}
    for process in processes:
        rank = merged.setdefault(process.rank, Rank(process.rank, node=process.node))
        for members, nbytes in process.bytes_by_members.items():
            if any(nodes.get(member) != process.node for member in members):
                rank.bytes_between_nodes += nbytes
        rank.calls += process.calls
        rank.nbytes += process.nbytes
        rank.host_bytes = max(rank.host_bytes, process.host_bytes)
        rank.refusals += process.refusals
        for gpu, use in process.gpus.items():
            if gpu not in rank.gpus or use.total > rank.gpus[gpu].total:
                rank.gpus[gpu] = use
                rank.breakdowns.pop(gpu, None)
                if gpu in process.details.breakdowns:
                    rank.breakdowns[gpu] = process.details.breakdowns[gpu]
    return sorted(merged.values(), key=lambda each: (each.number is None, each.number))


def _own_gpus(process: Figures) -> list[int]:
    """Those on which it uses NCCL, or else the one that its rank numbers, or else its fullest."""
    with_nccl = [gpu for gpu, use in process.gpus.items() if use.has_communicator]
    fullest = max(process.gpus, key=lambda gpu: (gpu == process.rank, process.gpus[gpu].total))
    return with_nccl or [fullest]


def _visits(processes: Sequence[Figures]) -> list[Visit]:
    owners = collections.defaultdict(set)
    for process in processes:
        for gpu in _own_gpus(process):
            owners[gpu].add(process.rank)
    visits: dict[tuple[int, int], Visit] = {}
    for process in sorted(processes, key=lambda each: max(u.total for u in each.gpus.values())):
        for gpu, use in process.gpus.items():
            others = sorted(each for each in owners[gpu] if each is not None)
            if others and process.rank is not None and process.rank not in others:
                split = process.details.breakdowns.get(gpu)
                largest = split.lines[0].line if split and split.lines else None
                visit = Visit(process.rank, gpu, others, use.allocated, use.first_line, largest)
                visits[process.rank, gpu] = visit
    return [visits[key] for key in sorted(visits)]


def _why_cut_short(processes: Sequence[Figures], status: int, has_job_faults: bool) -> str | None:
    if status < 0:
        return f"the command was ended by {signal.Signals(-status).name}"
    unfinished = {p.rank for p in processes if p.rank is not None and not p.has_ended_well}
    if unfinished:
        return f"{name_ranks(unfinished)} failed or got killed"
    if has_job_faults:
        return "a job had a fault"
    return f"the command exited with {status}" if status else None
