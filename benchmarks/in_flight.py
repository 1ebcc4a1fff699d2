"""What the checks cost with thousands of async calls in flight, beside verify=False.

Run it with: python benchmarks/in_flight.py
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from measuring import print_table, verdict

import harness

RANKS, CALLS = 4, 8000
TIMEOUT = 1800  # on a busy machine one run can outlast the default


def alike(world, count):
    tensors = [torch.ones(4, device=world.device) for _ in range(count)]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()


def of_many_sizes(world, count):
    tensors = [torch.ones(1 + index % 50, device=world.device) for index in range(count)]
    for work in reversed([dist.all_reduce(tensor, async_op=True) for tensor in tensors]):
        work.wait()


def on_slices(world, count):
    slices = torch.ones(count, 4, device=world.device).unbind()
    for work in [dist.all_reduce(each, async_op=True) for each in slices]:
        work.wait()


def messages(world, count):
    call = dist.irecv if world.rank % 2 else dist.isend
    tensors = [torch.ones(4, device=world.device) for _ in range(count)]
    for work in [call(tensor, world.rank ^ 1) for tensor in tensors]:
        work.wait()


PROGRAMS = {
    "all_reduce": alike,
    "50 sizes, waited for in reverse": of_many_sizes,
    "Slices of one buffer": on_slices,
    "isend and irecv": messages,
}


def in_rank(world, program, count):
    started = time.process_time()
    program(world, count)
    return time.process_time() - started


def seconds(program, count, **options):
    """The time of the whole run, verdict included, and the CPU time of the driver and all ranks."""
    wall, cpu = time.perf_counter(), time.process_time()
    in_ranks = harness.run(in_rank, program, count, world_size=RANKS, timeout=TIMEOUT, **options)
    return time.perf_counter() - wall, time.process_time() - cpu + sum(in_ranks)


def row(device, name, runs):
    settings = (CALLS, False), (CALLS, None), (CALLS // 4, None)
    samples = [
        [seconds(PROGRAMS[name], count, device=device, verify=verify) for count, verify in settings]
        for _ in range(runs)
    ]
    off, on, quarter = (
        [statistics.median(clock) for clock in zip(*each, strict=True)]
        for each in zip(*samples, strict=True)
    )
    times = f"{off[0]:.1f} s", f"{on[0]:.1f} s"
    ratios = (f"{each:.2f}" for each in (on[0] / off[0], on[1] / off[1], on[1] / quarter[1]))
    return device, name, *times, *ratios, verdict(on[0] <= 2 * off[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of which the median counts")
    parser.add_argument("--devices", nargs="+", default=["cpu", "simcuda"])
    arguments, rows = parser.parse_args(), []
    for device in arguments.devices:
        seconds(alike, 1, device=device)  # so that start-up is not timed
        rows += [row(device, name, arguments.runs) for name in PROGRAMS]
    costs = "verify=False", "Checks on", "Ratio", "In CPU time", "CPU time / a quarter's"
    print_table(("Device", f"{CALLS:,} calls", *costs, "2 times"), rows)


if __name__ == "__main__":
    main()
