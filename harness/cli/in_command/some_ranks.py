"""What ``--world-size`` adds: choosing the ranks, their variables, and what goes unchecked."""

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness import options
from harness._util import fault_plans
from harness._util.text import name_ranks, spans, words
from harness.cli.figures import Figures
from harness.cli.settings import Settings

LARGEST_WORLD = 16_384  # each call's record lists its group's ranks
_USUAL_GPUS = 8
_LAUNCHER = re.compile(r"(.*/)?(torchrun|torch\.distributed\.(run|launch)|deepspeed|mpirun|srun)")


def parse_size(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= LARGEST_WORLD):
        raise ValueError(f"expected a number from 1 to {LARGEST_WORLD}, not {text!r}.")
    return int(text)


def parse_ranks(text: str) -> list[int]:
    ranks: set[int] = set()
    for word in words(text) or [""]:
        found = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", word)
        if not (found and (run := range(int(found[1]), int(found[2] or found[1]) + 1))):
            raise ValueError(f"expected ranks and ranges, such as 0,8-15,1023, not {text!r}.")
        ranks.update(run)
    return sorted(ranks)


def settle(given: argparse.Namespace) -> None:
    """Check the flags that go with ``--world-size``, and fill in those that follow from it."""
    size, command = given.world_size, given.command
    if size is None:
        raise ValueError("--ranks picks the ranks of a world, so it needs --world-size.")
    if not given.shapes_only:
        raise ValueError(
            "--world-size starts only some ranks, and the values of the others are missing, so it "
            "needs --shapes-only. To run all ranks, use --gpus and a launcher such as torchrun."
        )
    if any(map(_LAUNCHER.fullmatch, command[:3])) or command[:2] == ["accelerate", "launch"]:
        raise ValueError(
            "--world-size starts the ranks itself, so leave the launcher out, as in: "
            f"harness-sim --shapes-only --world-size {size} python train.py"
        )
    given.ranks = ranks = given.ranks or sorted({0, size - 1})
    if beyond := [rank for rank in ranks if rank >= size]:
        raise ValueError(f"--ranks: a world of {size} has no {name_ranks(beyond)}. It starts at 0.")
    if idle := {fault.rank for fault in fault_plans.parse(given.faults, size)}.difference(ranks):
        raise ValueError(f"--fault names {name_ranks(idle)}, which --ranks does not. Add it there.")
    if len(ranks) > options.MAX_WORLD_SIZE:
        raise ValueError(
            f"--ranks names {len(ranks)} ranks, and each is a process. Name at most "
            f"{options.MAX_WORLD_SIZE}."
        )
    if given.gpus is None and given.nodes:
        given.gpus = min(options.MAX_WORLD_SIZE, max(1, size // given.nodes))
    given.gpus = given.gpus or max(n for n in range(1, _USUAL_GPUS + 1) if size % n == 0)
    nodes = given.nodes or max(1, size // given.gpus)
    if nodes * given.gpus != size and (nodes > 1 or size > given.gpus):
        raise ValueError(
            f"--world-size {size} does not fill {nodes} node{'s' * (nodes > 1)} of {given.gpus} "
            "GPUs. Change --gpus, which counts one node's, or --nodes."
        )
    given.nodes = nodes


def variables(settings: Settings, rank: int) -> dict[str, str]:
    """Return what torchrun gives that rank."""
    size = settings.world_size or 0
    given = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "LOCAL_RANK": rank % settings.gpus,
        "LOCAL_WORLD_SIZE": min(size, settings.gpus),
        "GROUP_RANK": rank // settings.gpus,
        "GROUP_WORLD_SIZE": settings.nodes,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    defaults = {"OMP_NUM_THREADS": 1, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1, "PYTHONUNBUFFERED": 1}
    given |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    return {name: str(value) for name, value in given.items()}


class Sample(NamedTuple):
    """The ranks that ran, and what they lacked of the others."""

    world_size: int
    ranks: Sequence[int]
    calls: int
    calls_alone: int  # of those, with no other member that ran
    sources: dict[str, set[int]]  # by line: the absent ranks that it received from
    wanted: set[int]  # the absent ranks without which it could not go on

    @classmethod
    def of(cls, settings: Settings, processes: Sequence[Figures]) -> "Sample | None":
        if settings.world_size is None:
            return None
        sources: dict[str, set[int]] = {}
        for line, rank in sorted(pair for each in processes for pair in each.details.sources):
            sources.setdefault(line, set()).add(rank)
        calls = sum(each.calls for each in processes), sum(each.calls_alone for each in processes)
        wanted = {rank for each in processes for rank in each.details.wanted}
        return cls(settings.world_size, settings.ranks, *calls, sources, wanted)

    def not_checked(self) -> Iterator[str]:
        if len(self.ranks) == self.world_size:
            return
        yield "Mismatches with an absent rank: its collectives, shapes and dtypes were not seen."
        yield "Hangs, NCCL's order and duplicate GPUs, wherever an absent rank takes part."
        yield "The absent ranks' own memory, races and errors, as of another pipeline stage."
        if self.calls_alone:
            yield (
                f"{self.calls_alone:,} of the {self.calls:,} calls were compared with no other "
                "rank's, since no other member ran."
            )
        for line, ranks in self.sources.items():
            yield f"What {line} received from {name_ranks(ranks)}. It got a stand-in."

    def describe(self) -> str:
        if len(self.ranks) == self.world_size:
            return f"all ranks of {self.world_size} ran."
        first = f"only {name_ranks(self.ranks)} of {self.world_size} ran, and stood for the rest."
        lines = [f"{first} Not checked:", *self.not_checked()]
        if self.wanted:
            flag = spans({*self.ranks, *self.wanted}).replace(" ", "")
            lines.append(f"The job needs {name_ranks(self.wanted)} too. Run it with --ranks {flag}")
        return "\n  ".join(lines)
