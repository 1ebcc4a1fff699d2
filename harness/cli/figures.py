"""What a process has used, for the closing table and the report.

It rewrites a file of its own at each change. A message at its end would not come from the ranks
that a launcher kills once one has run out of memory.
"""

import contextlib
import dataclasses
import functools
import pickle
from collections.abc import Iterator
from pathlib import Path

from harness.sim.memory.breakdown import Breakdown


@dataclasses.dataclass
class GpuUse:
    """One process's peaks on one GPU, in bytes."""

    first_line: str  # of the program, where it made its context there
    allocated: int = 0
    reserved: int = 0
    outside: int = 0  # of the allocator: the context and NCCL
    has_communicator: bool = False

    @property
    def total(self) -> int:
        return self.reserved + self.outside


@dataclasses.dataclass
class Details:
    """What is slow to find and to write, and so is brought up to date less often."""

    breakdowns: dict[int, Breakdown] = dataclasses.field(default_factory=dict)  # by GPU
    reads: dict[tuple[str, str], bool] = dataclasses.field(default_factory=dict)
    """Each line that has read a stand-in, and how, with whether it may have decided a shape."""
    syncs: dict[tuple[str, str], list[int]] = dataclasses.field(default_factory=dict)
    """For each line and op, how often the host has waited there: in start-up, and later."""
    sources: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    """Each line that has received from an absent rank, with that rank."""
    wanted: set[int] = dataclasses.field(default_factory=set)  # absent ranks that it had to have


@dataclasses.dataclass
class Figures:
    """One process's. GPUs are numbered through all nodes."""

    rank: int | None = None  # None for a process that has never made a default group
    gpus: dict[int, GpuUse] = dataclasses.field(default_factory=dict)
    calls: int = 0
    calls_alone: int = 0  # of ``calls``: those whose other members are all absent
    nbytes: int = 0
    node: int = 0
    bytes_by_members: dict[tuple[int, ...], int] = dataclasses.field(default_factory=dict)
    """``nbytes`` by the ranks that took part. It is kept only if there are several nodes."""
    refusals: int = 0  # out-of-memory errors
    host_bytes: int = 0  # the peak of its CPU tensors without values
    has_ended_well: bool = False
    pickled_details: bytes = pickle.dumps(Details())

    @functools.cached_property
    def details(self) -> Details:
        details: Details = pickle.loads(self.pickled_details)
        return details

    def encode(self) -> bytes:
        gpus = {slot: vars(use) for slot, use in self.gpus.items()}  # which is quicker
        return pickle.dumps(vars(self) | {"gpus": gpus}, protocol=4)


def found_in(folder: str) -> Iterator[Figures]:
    for path in Path(folder).iterdir():
        with contextlib.suppress(EOFError, pickle.UnpicklingError):  # it was killed as it began
            figures = Figures(**pickle.loads(path.read_bytes()))
            figures.gpus = {slot: GpuUse(**use) for slot, use in figures.gpus.items()}  # type: ignore[arg-type]
            yield figures
