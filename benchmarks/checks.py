"""What check_training costs, small and at real sizes, and the time of the conformance run.

Run it with: python benchmarks/checks.py [warm] [sizes] [conformance] [--millions 10 30 100]
At 100M parameters it needs about 13 GB of free memory.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time

import psutil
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


def warm():
    rows = []
    for style in STYLES:
        seconds = warm_seconds(style)
        work = f"check_training, {style}, 4 ranks"
        rows.append((work, f"{seconds:.2f} s", f"0.5 s: {verdict(seconds < 0.5)}"))
    print_table(("Work", "Time", "Target"), rows)


def stack(layers, width):
    pairs = ((nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(layers))
    return nn.Sequential(*(layer for each in pairs for layer in each))


def adam(parameters):
    return torch.optim.Adam(parameters, lr=1e-4)


def plain_ddp(world, build, batch):
    model = STYLES["DDP"](build(), world)
    optimizer = adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(batch.chunk(world.size)[world.rank]).square().mean().backward()
        optimizer.step()


def checked_ddp(world, build, batch):
    harness.check_training(world, build, STYLES["DDP"], batch, optimizer=adam)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def cost_on_rank(world, train, millions):
    train(world, lambda: stack(1, 8), torch.randn(32, 8))  # so that imports count on neither side
    world.gather(None)
    held, started, used = psutil.Process().memory_info().rss, time.time(), time.process_time()
    train(world, lambda: stack(millions, 1000), torch.randn(32, 1000))
    return time.time() - started, time.process_time() - used, peak_bytes() - held


def cost(train, millions):
    """Seconds, CPU seconds, and the bytes added to the peaks of both ranks and this process."""
    before = peak_bytes()
    by_rank = harness.run(cost_on_rank, train, millions, world_size=2, fresh=True, timeout=900)
    seconds, cpu, added = zip(*by_rank, strict=True)
    return max(seconds), sum(cpu), sum(added) + peak_bytes() - before


def sizes(millions):
    harness.run(cost_on_rank, plain_ddp, 1, world_size=2)
    rows = []
    for size in millions:
        plain, checked = cost(plain_ddp, size), cost(checked_ddp, size)
        seconds, cpu, memory = (ours / theirs for ours, theirs in zip(checked, plain, strict=True))
        rows.append(
            (
                f"{size}M",
                *(f"{each[0]:.1f} s, {each[2] / 1e9:.2f} GB" for each in (plain, checked)),
                f"{seconds:.1f} (8: {verdict(seconds <= 8)})",
                f"{cpu:.1f}",
                f"{memory:.1f} (4: {verdict(memory <= 4)})",
            )
        )
    header = "Parameters", "Plain DDP", "check_training", "Time ratio", "CPU ratio", "Memory ratio"
    print_table(header, rows)


def conformance():
    started = time.perf_counter()
    command = [sys.executable, "-m", "harness.conformance"]
    summary = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()[-1]
    seconds = time.perf_counter() - started
    target = f"120 s: {verdict(seconds < 120)}"
    row = "Conformance, 2 and 3 ranks", f"{seconds:.0f} s", target, summary
    print_table(("Work", "Time", "Target", "Result"), [row])


def main():
    parts = {"warm": warm, "sizes": lambda: sizes(given.millions), "conformance": conformance}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}. By default all.")
    parser.add_argument("--millions", type=int, nargs="+", default=[10, 30, 100])
    given = parser.parse_args()
    if unknown := {*given.parts} - {*parts}:
        parser.error(f"there is no part named {unknown.pop()}")
    for name in given.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
