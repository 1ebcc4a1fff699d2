"""A large argument and a large world, each beside ranks that are forked and joined by hand.

Run it with: python benchmarks/scale.py [RANKS]
"""

import concurrent.futures
import functools
import multiprocessing
import os
import resource
import socket
import sys
import time

os.environ["OMP_NUM_THREADS"] = "1"  # as in our ranks, and so that this process can fork

import psutil
import torch
import torch.distributed as dist
from measuring import print_table, verdict

import harness

MEGABYTES = 100


def all_reduce(world=None):
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == dist.get_world_size()


def bare_rank(rank, size, port, ends):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.TCPStore(
        "127.0.0.1",
        port.getsockname()[1],
        is_master=not rank,
        wait_for_workers=False,
        master_listen_fd=None if rank else port.fileno(),
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    all_reduce()
    ends.put(rank)
    time.sleep(3600)


def bare_seconds(size):
    context = multiprocessing.get_context("fork")
    ends, started = context.Queue(), time.perf_counter()
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as port:
        ranks = [context.Process(target=bare_rank, args=(r, size, port, ends)) for r in range(size)]
        try:
            for rank in ranks:
                rank.start()
            for _ in ranks:
                ends.get(timeout=1000)
            return time.perf_counter() - started
        finally:
            for rank in filter(multiprocessing.Process.is_alive, ranks):
                rank.kill()
                rank.join()


def our_seconds(size):
    started = time.perf_counter()
    with harness.RankPool(size, timeout=1000) as pool:
        pool.run(all_reduce)
        return time.perf_counter() - started


def megabytes_in_use():
    """The private memory of this process's family, and the machine's files in memory."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    private = sum((info := each.memory_info()).rss - info.shared for each in family)
    return (private + psutil.virtual_memory().shared) / 1e6


def use(world, tensor, writers):
    if world.rank < writers:
        tensor.add_(1)
    assert tensor.min() == 1 + (world.rank < writers)
    time.sleep(0.3)  # so that the peak is seen


def peak_megabytes(call):
    """Above the level before the argument was made, so the argument itself counts."""
    before = peak = megabytes_in_use()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(call, torch.ones(MEGABYTES * 250_000))
        while not running.done():
            peak = max(peak, megabytes_in_use())
        running.result()
    return peak - before


def main(size=256):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, hard), hard))
    bare = bare_seconds(size)
    rows = []
    with harness.RankPool(4) as pool:  # which also starts the fork server, as the peer has torch
        pool.run(use, torch.ones(1), 0)
        for writers in (0, 1, 4):
            peak = peak_megabytes(functools.partial(pool.run, use, kwargs={"writers": writers}))
            limit = (3 + writers) * MEGABYTES
            work = f"A {MEGABYTES} MB argument, {writers} of 4 ranks write"
            rows.append((work, f"{peak:.0f} MB", "", f"{limit} MB: {verdict(peak <= limit)}"))
    ours = our_seconds(size)
    target = f"20 s or 1.3x: {verdict(ours <= max(20, 1.3 * bare))}"
    peer = f"bare ranks {bare:.1f} s ({ours / bare:.2f}x)"
    rows.append((f"Start {size} ranks, one all_reduce", f"{ours:.1f} s", peer, target))
    print_table(("Work", "Harness", "Peer", "Target"), rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
