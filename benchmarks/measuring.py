"""What the benchmarks share: timing a pytest command, and printing a table."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

STOPWATCH = """
import time
ends, total = [], 0

def processor_seconds():
    import psutil
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(each.cpu_times()[:4]) for each in family)

def pytest_collection_finish(session):
    global total
    total = len(session.items)

def pytest_runtest_logfinish():
    global used
    if total > 1 and not ends:
        used = -processor_seconds()
    ends.append(time.perf_counter())
    if 1 < total == len(ends):
        used += processor_seconds()

def pytest_terminal_summary(terminalreporter):
    if (more := total - 1) > 0:
        terminalreporter.write_line(f"EACH {(ends[-1] - ends[0]) / more} {used / more}")
"""


class Timing(NamedTuple):
    """In seconds. The last two are for each test after the first."""

    whole: float
    each: float = 0.0
    processor: float = 0.0  # of all processes together


def time_pytest(source, *arguments, environment=None):
    """Run a test file once."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conftest.py").write_text(STOPWATCH)
        Path(folder, "test_bench.py").write_text(source)
        # Shuffled, a warm-up test might not come first.
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:randomly", *arguments]
        started = time.perf_counter()
        ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        whole = time.perf_counter() - started
    if ended.returncode:
        raise SystemExit(ended.stdout + ended.stderr)
    return Timing(whole, *map(float, ended.stdout.partition("EACH ")[2].split()[:2]))


def in_turns(jobs, rounds, pick=min):
    """Each job's best timing. They take turns, so that a slow minute falls on all of them."""
    timings = [{name: job() for name, job in jobs.items()} for _ in range(rounds)]
    return {
        name: Timing(*map(pick, zip(*(each[name] for each in timings), strict=True)))
        for name in jobs
    }


def seconds_per_all_reduce(world, calls=200):
    x = torch.zeros(4)
    dist.barrier()
    started = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(x)
    return (time.perf_counter() - started) / calls


def print_table(header, rows):
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores")
    lines = [header, *rows]
    widths = [max(len(str(line[column])) for line in lines) for column in range(len(header))]
    for line in lines:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(line, widths, strict=True)))


def verdict(is_met):
    return "met" if is_met else "MISSED"
