"""The time and memory of the 64-rank test in examples, as a whole pytest command.

Run it with: python benchmarks/large_mesh.py
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
from measuring import print_table

TEST = Path(__file__).parent.parent / "examples/test_64_ranks.py"
SAMPLE_SECONDS = 3.0


def sample(root, cpu_seconds):
    """Ranks are forked, so each page counts once, in equal parts for those that share it."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
            cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
    return total


def main():
    command = [sys.executable, "-m", "pytest", "-q", "--thorough", "-p", "no:randomly", str(TEST)]
    started, peak, cpu_seconds = time.perf_counter(), 0, {}
    run = psutil.Popen(command, cwd=TEST.parents[1])
    while run.poll() is None:
        peak = max(peak, sample(run, cpu_seconds))
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            run.wait(SAMPLE_SECONDS)
    if run.returncode:
        raise SystemExit("the test failed")
    wall, cpu = time.perf_counter() - started, sum(cpu_seconds.values())
    row = ("64 ranks, 4 x 4 x 4", f"{wall:.0f} s", f"{cpu:.0f} s", f"{peak / 1e9:.1f} GB")
    print_table(("Test", "Time", "CPU time", "Peak memory"), [row])


if __name__ == "__main__":
    main()
