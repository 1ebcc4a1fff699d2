"""What the benchmarks share: timing a pytest command, and printing a table."""

import os
import platform
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import torch
import torch.distributed as dist


def time_pytest(source, *arguments, runs=3):
    """Run a test file. Returns the best (whole command, first to last test) seconds."""
    stopwatch = """
        import time
        ends = []
        def pytest_runtest_logfinish():
            ends.append(time.perf_counter())
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.write_line(f"SPAN {ends[-1] - ends[0]}")
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conftest.py").write_text(textwrap.dedent(stopwatch))
        Path(folder, "test_bench.py").write_text(textwrap.dedent(source))
        # Shuffled, a warm-up test might not come first.
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:randomly", *arguments]
        wholes, spans = [], []
        for _ in range(runs):
            started = time.perf_counter()
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            wholes.append(time.perf_counter() - started)
            if result.returncode:
                raise SystemExit(result.stdout + result.stderr)
            spans.append(float(result.stdout.partition("SPAN ")[2].split()[0]))
    return min(wholes), min(spans)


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
