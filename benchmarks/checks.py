"""The time of a warm check_training, and of the whole conformance run.

Run it with: python benchmarks/checks.py
"""

import statistics
import subprocess
import sys
import time

import torch
from measuring import print_table, verdict
from torch import nn
from torch.distributed.fsdp import fully_shard

import harness

STYLES = {
    "DDP": lambda model, world: nn.parallel.DistributedDataParallel(model),
    "FSDP2": lambda model, world: fully_shard(model, mesh=world.mesh()),
}


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def check(world, style):
    harness.check_training(world, mlp, STYLES[style], torch.randn(8, 16))


def warm_seconds(style):
    times = []
    for _ in range(11):
        started = time.perf_counter()
        harness.run(check, style, world_size=4)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def main():
    rows = []
    for style in STYLES:
        seconds = warm_seconds(style)
        work = f"check_training, {style}, 4 ranks"
        rows.append((work, f"{seconds:.2f} s", f"0.5 s: {verdict(seconds < 0.5)}", ""))
    started = time.perf_counter()
    command = [sys.executable, "-m", "harness.conformance"]
    summary = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1]
    seconds = time.perf_counter() - started
    target = f"120 s: {verdict(seconds < 120)}"
    rows.append(("Conformance, 2 and 3 ranks", f"{seconds:.0f} s", target, summary))
    print_table(("Work", "Time", "Target", "Result"), rows)


if __name__ == "__main__":
    main()
