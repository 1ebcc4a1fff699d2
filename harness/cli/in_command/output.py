"""All that harness-sim itself prints. It goes to stderr, since stdout is the command's."""

import contextlib
import re
import shlex
import signal
import sys
import textwrap
from collections.abc import Collection, Sequence

from harness._util.text import name_ranks
from harness.cli.in_command.clients import Client
from harness.cli.messages import Fault
from harness.cli.settings import Settings

# The checks name their options as the marker has them.
_AS_FLAGS = (
    (r"allow_hazards=\[['\"]([\w-]+)['\"]\]", r"--allow-hazards \1"),
    (r"verify=False", "--no-verify"),
    (r"same_line=True", "--same-line"),
)


def say(text: str) -> str:
    """Print a message of harness-sim's, and return what was printed."""
    for option, flag in _AS_FLAGS:
        text = re.sub(option, flag, text)
    text = f"harness-sim: {text}"
    if sys.stderr is not None:
        with contextlib.suppress(OSError):  # a closed stderr must not stop the watch
            sys.stderr.write(f"{text}\n")
            sys.stderr.flush()
    return text


def banner(settings: Settings, visible: int) -> str:
    gpus, seed = settings.gpus, settings.seed
    how = "with shapes only" if settings.shapes_only else "computed on the CPU"
    hidden = f" CUDA_VISIBLE_DEVICES shows {visible} of them." if visible < gpus else ""
    nodes = f" on each of {settings.nodes} nodes" * (settings.nodes > 1)
    return (
        f"{gpus} simulated GPU{'s' * (gpus > 1)}{nodes}, {how}. This is no GPU run.{hidden} "
        f"Replay it with --seed {seed}"
    )


def job_fault(number: int, test: str | None, fault: Exception) -> str:
    return f"job {number}{_during(test)}: {type(fault).__name__}: {fault}"


def failed_command(where: str, status: int) -> str:
    how = f"exited with {status}" if status > 0 else f"died of {signal.Signals(-status).name}"
    return f"the command on {where} {how}, so it was ended on the others."


def incomplete_job(present: Collection[int], size: int) -> str:
    absent = set(range(size)).difference(present)
    return (
        f"the collectives of a job of {size} were not fully checked, because {name_ranks(absent)} "
        "did not run under this command. Start all ranks under one harness-sim."
    )


def unreached_process(command: Sequence[str]) -> str:
    shown = textwrap.shorten(shlex.join(command), 200, placeholder=" ...")
    return (
        f"this process has no simulated GPUs, and is not checked: {shown}\nPython was started with "
        "-I, -E or -S, or without the variables that harness-sim sets. Drop the flag, or pass on "
        "PYTHONPATH, LD_LIBRARY_PATH and HARNESS_*."
    )


def raised_faults(clients: Sequence[Client], *, is_note: bool) -> list[str]:
    """Describe each fault once, with all the processes that raised it."""
    raisers: dict[Fault, list[int]] = {}
    for client in clients:
        for fault in client.faults:
            if fault.is_note == is_note:
                raiser = client.pid if fault.rank is None else fault.rank
                raisers.setdefault(fault._replace(rank=None), []).append(raiser)
    lines = []
    for (text, job, _, test, _), numbers in raisers.items():
        processes = ", ".join(f"process {pid}" for pid in numbers)
        who = processes if job is None else f"job {job}, {name_ranks(numbers)}"
        lines.append(f"{'note: ' * is_note}{who}{_during(test)}: {text}")
    return lines


def verdict(count: int, was_swallowed: bool) -> str:
    found = f"{count} fault{'s' * (count > 1)} found"
    if was_swallowed:
        return f"{found}, so this run fails though the command itself exited with 0."
    return f"{found}, as reported above."


def _during(test: str | None) -> str:
    return f" in {test}" if test else ""
