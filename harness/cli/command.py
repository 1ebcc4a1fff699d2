"""The ``harness-sim`` command."""

import argparse
import contextlib
import dataclasses
import os
import random
import shlex
from collections.abc import Callable, Sequence
from typing import NoReturn

from harness import gpu_models, options
from harness._util import fault_plans, host_memory, offers, scratch, sizes
from harness.cli.in_command import environment, folders, measures, nodes, output, some_ranks
from harness.cli.in_command.child import Child, exit_like
from harness.cli.in_command.summary import summarise
from harness.cli.in_command.watcher import Watcher
from harness.cli.settings import EXPECTED_TIMEOUTS, TIMEOUT, Settings
from harness.errors import HarnessError
from harness.sim.kind import visible_slots

_FAULT_STATUS = 1
_CANNOT_START, _CANNOT_EXECUTE, _NOT_FOUND = 125, 126, 127  # as env and timeout have them


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    given = _parse(arguments)
    try:
        scratch.require_temporary_folder()
    except HarnessError as error:
        output.say(f"error: {error}")
        exit_like(_CANNOT_START)
    with folders.private(has_nodes=given.nodes > 1) as at:
        names = {field.name for field in dataclasses.fields(Settings)}
        settings = Settings(folder=at, **{k: v for k, v in vars(given).items() if k in names})
        status = _run(given.command, settings)
    exit_like(status)


def _run(command: Sequence[str], settings: Settings) -> int:
    child = Child()
    measures.prepare(settings)
    os.mkdir(settings.seeds_folder)
    watcher, trace = Watcher(settings, child.wake_up), measures.GrowingTrace(settings)
    output.say(output.banner(settings, len(visible_slots(settings.slots))))
    status = None
    try:
        try:
            child.start(command, environment.for_each_copy(settings), labels=not settings.ranks)
        except OSError as error:
            return _explain_failed_start(command[0], error)
        while (status := child.poll()) is None:
            watcher.step()
            trace.step()
            if not settings.shapes_only and child.end_if_too_large():
                output.say(f"error: this machine is running out of memory. {host_memory.ADVICE}")
    finally:
        watcher.close()
        is_cut_short = status is None or status < 0 or child.was_told_to_end
        child.close(ends_descendants=is_cut_short or bool(watcher.job_faults))
    if (copy := child.stopped_for) is not None:
        where = f"rank {settings.ranks[copy]}" if settings.ranks else f"node {copy}"
        output.say(output.failed_command(where, status))
    summary = summarise(settings, status, bool(watcher.job_faults))
    is_traced = trace.finish(watcher.marks)
    measures.show(summary)
    status = _conclude(watcher, settings, status) or (0 if is_traced else _FAULT_STATUS)
    is_written = measures.write_report(settings, summary, command, status)
    return status or (0 if is_written else _FAULT_STATUS)


def _conclude(watcher: Watcher, settings: Settings, status: int) -> int:
    for fault in settings.planned_faults:
        if fault not in watcher.injected:
            output.say(f"error: {fault.never_came()}")
            status = status or _FAULT_STATUS
    raised = output.raised_faults(watcher.clients, is_note=False)
    for text in (*output.raised_faults(watcher.clients, is_note=True), *raised):
        output.say(text)
    if not (count := len(raised) + len(watcher.job_faults)):
        return status
    output.say(output.verdict(count, was_swallowed=status == 0))
    return status or _FAULT_STATUS


def _explain_failed_start(program: str, error: OSError) -> int:
    is_missing = isinstance(error, FileNotFoundError)
    problem = "command not found" if is_missing else f"cannot be run ({error.strerror})"
    hint = ""
    if " " in program and not os.path.exists(program):
        hint = " Give the command without quotes around it, or as: sh -c 'COMMAND'"
    elif program.endswith(".py"):
        hint = f" To run a script, name its interpreter or launcher: python {shlex.quote(program)}"
    elif program.isdecimal():
        hint = f" To ask for that many GPUs, write: --gpus {program}"
    elif "=" in program:
        hint = f" Set variables before harness-sim, or with: env {program} COMMAND"
    output.say(f"error: {program}: {problem}.{hint}")
    return _NOT_FOUND if is_missing else _CANNOT_EXECUTE


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line. A flag whose name is a field of ``Settings`` goes there."""
    parser = argparse.ArgumentParser(
        prog="harness-sim",
        usage="%(prog)s [--gpus N] [options] COMMAND [ARGUMENT ...]",
        description="Run a command on a machine with simulated GPUs. Every Python process under "
        "it finds them once it imports torch, and its collectives and streams are checked.",
        epilog="example: harness-sim --gpus 4 torchrun --nproc-per-node 4 train.py",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--gpus",
        type=_parsed_by(_parse_count),
        metavar="N",
        help=f"how many GPUs each node has (default: {options.DEFAULT_WORLD_SIZE}, or with "
        "--world-size up to 8)",
    )
    parser.add_argument(
        "--nodes",
        type=_parsed_by(_parse_count),
        metavar="N",
        help="simulate that many machines, and run the command once on each (default: 1)",
    )
    parser.add_argument(
        "--gpu-model",
        type=_parsed_by(lambda text: gpu_models.parse("it", text).name),
        default=gpu_models.DEFAULT.name,
        metavar="CARD",
        help=f"which card they are: {', '.join(gpu_models.MODELS)} (default: %(default)s)",
    )
    parser.add_argument(
        "--gpu-memory",
        type=_parsed_by(lambda text: sizes.parse("it", text)),
        metavar="SIZE",
        help="each GPU's memory, such as 24GiB (default: the card's)",
    )
    parser.add_argument(
        "--shapes-only",
        action="store_true",
        help="let big tensors go without values, so that a job of any size can run",
    )
    parser.add_argument(
        "--world-size",
        type=_parsed_by(some_ranks.parse_size),
        metavar="N",
        help="with --shapes-only: start some ranks of a job of that many, as torchrun would, and "
        "let them stand for the rest",
    )
    parser.add_argument(
        "--ranks",
        type=_parsed_by(some_ranks.parse_ranks),
        default=(),
        metavar="RANKS",
        help="with --world-size: which ones, such as 0,8-15 (default: the first and the last)",
    )
    parser.add_argument(
        "--routing",
        choices=options.ROUTINGS,
        default=options.ROUTINGS[0],
        help="with --shapes-only: whether a router spreads its tokens evenly over the experts, or "
        "sends all to the same ones (default: %(default)s)",
    )
    parser.add_argument(
        "--packages",
        type=_parsed_by(offers.parse),
        action="extend",
        default=[],
        metavar="NAMES",
        help=f"offer equivalents of these where they are not installed: {', '.join(offers.NAMES)}",
    )
    parser.add_argument(
        "--inductor",
        action=argparse.BooleanOptionalAction,
        help="let the real Inductor compile for torch.compile, which otherwise runs op by op "
        "(default: with --shapes-only, if triton is installed)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=random.randrange(2**31),
        metavar="N",
        help="replay the random numbers that torch drew without a seed (default: a new one)",
    )
    parser.add_argument(
        "--trace",
        type=_parsed_by(measures.parse_trace),
        metavar="FILE",
        help="write a Chrome trace of the ranks, for Perfetto",
    )
    parser.add_argument(
        "--report",
        type=_parsed_by(measures.parse_report),
        metavar="FILE",
        help="write the closing table as JSON",
    )
    parser.add_argument(
        "--allow-hazards",
        type=_parsed_by(options.parse_hazards),
        action="extend",
        default=[],
        metavar="NAMES",
        help=f"let these pass, with commas between them: {', '.join(options.HAZARDS)}",
    )
    parser.add_argument(
        "--verify",
        action=argparse.BooleanOptionalAction,
        help="also recompute the result of every collective, or turn the checks off",
    )
    parser.add_argument(
        "--same-line",
        action="store_true",
        help="demand that all ranks make each collective call from the same line",
    )
    parser.add_argument(
        "--expected-timeouts",
        type=_parsed_by(_parse_seconds),
        default=EXPECTED_TIMEOUTS,
        metavar="SECONDS",
        help="a call with a shorter timeout is left to run into it, and is no deadlock "
        "(default: %(default)g)",
    )
    parser.add_argument(
        "--timeout",
        type=_parsed_by(_parse_seconds),
        default=TIMEOUT,
        metavar="SECONDS",
        help="fail a job in which nothing has moved for that long (default: %(default)g)",
    )
    parser.add_argument(
        "--fault",
        dest="faults",
        action="append",
        default=[],
        metavar="FAULT",
        help=f"do this to a rank at its Nth collective, once: {fault_plans.FORMS}",
    )
    parser.add_argument(
        "--syncs",
        action="store_true",
        help="list the lines at which the host has waited for a GPU",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    if given.routing != options.ROUTINGS[0] and not given.shapes_only:
        parser.error("--routing decides only stand-ins, so it needs --shapes-only.")
    if given.verify and given.shapes_only:
        parser.error(
            "--verify needs true values, which --shapes-only leaves out. Drop one of them."
        )
    if given.command[:1] == ["--"]:
        del given.command[0]
    if not any(given.command[:1]):  # also an empty word, as from a variable that is not set
        parser.error("no command to run. Name one, as in: harness-sim --gpus 2 python train.py")
    try:
        options.parse_inductor("--inductor", given.inductor)
        if given.world_size or given.ranks:
            some_ranks.settle(given)
        elif given.nodes:
            nodes.check_launch(given.command, given.nodes)
        given.gpus, given.nodes = given.gpus or options.DEFAULT_WORLD_SIZE, given.nodes or 1
        fault_plans.parse(given.faults, given.world_size or given.gpus * given.nodes)
    except ValueError as error:
        parser.error(str(error))
    return given


def _parse_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= options.MAX_WORLD_SIZE):
        raise ValueError(f"expected a number from 1 to {options.MAX_WORLD_SIZE}, not {text!r}.")
    return int(text)


def _parse_seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        return options.parse_seconds("it", float(text))
    raise ValueError(f"expected a positive number of seconds, not {text!r}.")


def _parsed_by(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Make an argparse type that keeps a ValueError's text, which argparse would replace."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except (TypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert
