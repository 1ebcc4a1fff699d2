"""What a collective costs on simcuda with every check on, beside another checkout of the harness.

Run it with: python benchmarks/simulated_collective.py [OTHER_CHECKOUT]
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import print_table

import harness

CALLS, BATCHES, ROUNDS = 50, 12, 7  # short batches, so that some miss the machine's slow moments


def alone(x, peer):
    dist.all_reduce(x)


def then_an_op(x, peer):
    dist.all_reduce(x)
    x.div_(2)


def then_item(x, peer):
    dist.all_reduce(x)
    x[0].item()


def round_trip(x, peer):
    for call in (dist.send, dist.recv)[:: 1 if peer else -1]:
        call(x, peer)


def time_each(world):
    x, times = torch.zeros(4, device=world.device), {}
    for step in (alone, then_an_op, then_item, round_trip) * BATCHES:
        dist.barrier()
        wall, processor = time.perf_counter(), time.process_time()
        for _ in range(CALLS):
            step(x, 1 - world.rank)
        torch.cuda.synchronize()
        spent = time.perf_counter() - wall, time.process_time() - processor
        times.setdefault(step.__name__, []).append(spent)
    return times


def measure(checkout):
    variables = {**os.environ, "PYTHONPATH": str(checkout)}
    return json.loads(subprocess.check_output([sys.executable, __file__, "--here"], env=variables))


def main(checkouts):
    rounds = [[measure(each) for each in checkouts] for _ in range(ROUNDS)]
    rows = []
    for name in rounds[0][0]:
        best = [
            min(batch[kind] for each in rounds for batch in each[at][name]) / CALLS * 1e6
            for at in range(len(checkouts))
            for kind in (0, 1)
        ]
        rows.append((name, *(f"{each:.0f} µs" for each in best)))
    header = ("Step", "Time", "Processor", "The other's time", "Its processor")
    print_table(header[: len(rows[0])], rows)


if __name__ == "__main__":
    if sys.argv[1:] == ["--here"]:
        print(json.dumps(harness.run(time_each, world_size=2, device="simcuda")[0]))
    else:
        main([Path(__file__).resolve().parents[1], *sys.argv[1:]])
