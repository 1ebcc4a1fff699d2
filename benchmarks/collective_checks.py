"""What the collective checks cost and how soon they report, beside TORCH_DISTRIBUTED_DEBUG=DETAIL.

Run it with: python benchmarks/collective_checks.py
"""

import contextlib
import io
import os
import statistics
import time

import torch
import torch.distributed as dist
from measuring import print_table, seconds_per_all_reduce, verdict

import harness
from harness._compat.dispatcher import BELOW_BACKEND_SELECT

PEER_TIMEOUT = 5


def with_detail(body):
    """Run ``body`` under torch's own checks, and not ours. It needs a group made afterwards."""

    def run(world):
        os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
        dist.set_debug_level_from_env()
        dist.init_process_group("gloo")
        return body(world)

    return run


def cycle(world):
    first, second = dist.new_group(), dist.new_group()
    for group in (first, second) if world.rank else (second, first):
        dist.barrier(group)


FAULTS = {
    "collective": lambda w: dist.all_reduce(torch.ones(2)) if w.rank else dist.barrier(),
    "dtype": lambda w: dist.all_reduce(torch.ones(2, dtype=torch.int32 if w.rank else None)),
    "size": lambda w: dist.all_reduce(torch.ones(2 if w.rank else 6)),
    "reduce op": lambda w: dist.all_reduce(
        torch.ones(2), dist.ReduceOp.SUM if w.rank else dist.ReduceOp.MAX
    ),
    "root": lambda w: dist.broadcast(torch.ones(2), min(w.rank, 1)),
    "strided view": lambda w: dist.broadcast(torch.ones(3, 3)[:, 0], 0),
    "early return": lambda w: w.rank and dist.barrier(),
    "cycle of groups": cycle,
    "all in recv": lambda w: dist.recv(torch.ones(1), w.rank ^ 1),
    "new_group on one rank": lambda w: w.rank or bool(dist.new_group([0, 1])),
}


def outcome(fault, **options):
    harness.run(lambda world: None, world_size=4)  # so that start-up is not timed
    started = time.perf_counter()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            harness.run(fault, world_size=4, **options)
    except harness.HarnessError as error:
        name = type(error).__name__
    except RuntimeError as error:
        name = "names it" if "mismatch" in str(error) else "another error"
    else:
        name = "passes"
    return {"RankTimeout": "hangs"}.get(name, name), time.perf_counter() - started


def through_an_empty_kernel(world):
    """The least that any Python code at the harness's interception point can cost."""
    launch = torch.ops.c10d.allreduce_.default._handle.redispatch_boxed

    def kernel(keys, *args):
        return launch(keys & BELOW_BACKEND_SELECT, *args)

    with torch.library._scoped_library("c10d", "IMPL") as library:
        library.m.impl("allreduce_", "BackendSelect", kernel, True)
        return seconds_per_all_reduce(world)


def costs(size):
    modes = {
        "off": (seconds_per_all_reduce, False),
        "empty kernel": (through_an_empty_kernel, False),
        "default": (seconds_per_all_reduce, None),
        "verify=True": (seconds_per_all_reduce, True),
    }
    samples = {name: [] for name in (*modes, "DETAIL")}
    for turn in range(30):
        for name, (body, verify) in modes.items():
            if not verify or turn < 3:
                samples[name].append(max(harness.run(body, world_size=size, verify=verify)))
    for _ in range(3):
        with contextlib.redirect_stderr(io.StringIO()):
            peer = harness.run(
                with_detail(seconds_per_all_reduce), world_size=size, verify=False, init=False
            )
        samples["DETAIL"].append(max(peer))
    off, *others = (statistics.median(each) * 1e6 for each in samples.values())
    extra = [each - off for each in others]
    return size, f"{off:.0f} µs", *(f"+{each:.0f} µs" for each in extra), verdict(extra[1] <= 100)


def main():
    header = ("Ranks", "Bare", "Empty kernel", "Default checks", "verify=True", "DETAIL", "100 µs")
    print_table(header, [costs(size) for size in (1, 2, 4)])
    rows = []
    for name, fault in FAULTS.items():
        ours, seconds = outcome(fault)
        peer, _ = outcome(with_detail(fault), verify=False, init=False, timeout=PEER_TIMEOUT)
        rows.append((name, ours, f"{seconds:.2f} s", verdict(seconds < 1), peer))
    print_table(("Fault at 4 ranks", "Harness", "Time to report", "1 s", "DETAIL"), rows)


if __name__ == "__main__":
    main()
