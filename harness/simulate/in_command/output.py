"""All that harness-sim itself prints. It goes to stderr, since stdout is the command's."""

import contextlib
import re
import sys
from collections.abc import Collection, Sequence

from harness._util.text import name_ranks
from harness.simulate.in_command.clients import Client

# The checks name their options as the marker has them.
_AS_FLAGS = (
    (r"allow_hazards=\[['\"]([\w-]+)['\"]\]", r"--allow-hazards \1"),
    (r"verify=False", "--no-verify"),
    (r"same_line=True", "--same-line"),
)


def say(text: str) -> str:
    """Returns what it has printed."""
    for option, flag in _AS_FLAGS:
        text = re.sub(option, flag, text)
    text = f"harness-sim: {text}"
    if sys.stderr is not None:
        with contextlib.suppress(OSError):  # a closed stderr must not stop the watch
            sys.stderr.write(f"{text}\n")
            sys.stderr.flush()
    return text


def banner(gpus: int, visible: int) -> str:
    hidden = f" CUDA_VISIBLE_DEVICES shows {visible} of them." if visible < gpus else ""
    return (
        f"{gpus} simulated GPU{'s' * (gpus > 1)}, computed on the CPU. This is no GPU run.{hidden}"
    )


def job_fault(number: int, fault: Exception) -> str:
    return f"job {number}: {type(fault).__name__}: {fault}"


def incomplete_job(present: Collection[int], size: int) -> str:
    absent = set(range(size)).difference(present)
    return (
        f"the collectives of a job of {size} were not fully checked, because {name_ranks(absent)} "
        "did not run under this command. Start all ranks under one harness-sim."
    )


def raised_faults(clients: Sequence[Client]) -> list[str]:
    """Each once, with all the processes that raised it."""
    by_text: dict[tuple[int | None, str], list[Client]] = {}
    for client in clients:
        for text in client.faults:
            by_text.setdefault((client.job, text), []).append(client)
    return [f"{_name(raisers)}: {text}" for (_, text), raisers in by_text.items()]


def verdict(count: int, was_swallowed: bool) -> str:
    found = f"{count} fault{'s' * (count > 1)} found"
    if was_swallowed:
        return f"{found}, so this run fails though the command itself exited with 0."
    return f"{found}, as reported above."


def _name(clients: Sequence[Client]) -> str:
    """They are all of one job, or all of none."""
    ranks = [client.rank for client in clients if client.rank is not None]
    if ranks:
        return f"job {clients[0].job}, {name_ranks(ranks)}"
    return ", ".join(f"process {client.pid}" for client in clients)
