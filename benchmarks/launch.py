"""The cost of a test, beside torch's own ways: 4 ranks, one small all_reduce a test.

Run it with: python benchmarks/launch.py [ROUNDS]
"""

import functools
import sys

import psutil
import torch
import torch.distributed as dist
from measuring import in_turns, print_table, seconds_per_all_reduce, time_pytest, verdict

import harness

HEADER = """
import os, pytest, torch, torch.distributed as dist

def body():
    x = torch.ones(4)
    dist.all_reduce(x)
    assert x[0] == 4
"""
OURS = """
@pytest.mark.ranks(4, device="cpu", fresh={fresh})
def test_{index}(world):
    body()
"""
SPAWN = """
def rank_main(rank, path):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=4)
    body()
    dist.destroy_process_group()

@pytest.mark.parametrize("index", range(2))
def test_spawn(index, tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=4)
"""
# The least that fresh ranks can cost: no harness, no checks and no reports.
FORKED = """
import gc, socket

def rank_main(rank, port):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    store = dist.TCPStore(
        *port.getsockname(), is_master=not rank, wait_for_workers=False,
        master_listen_fd=None if rank else port.fileno(),
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4)
    body()
    os._exit(0)

def forked(rank, port):
    if not (pid := os.fork()):
        try:
            rank_main(rank, port)
        finally:
            os._exit(1)
    return pid

@pytest.mark.parametrize("index", range(21))
def test_forked(index, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    gc.freeze()
    with socket.create_server(("127.0.0.1", 0)) as port:
        pids = [forked(rank, port) for rank in range(4)]
        assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * 4
"""
CONTINUOUS = """
from torch.testing._internal import common_distributed

class TestPeer(common_distributed.MultiProcContinuousTest):
    world_size = 4

    @classmethod
    def backend_str(cls):
        return "gloo"
"""
EXAMPLES = """
from hypothesis import given, settings, strategies as st

@pytest.mark.ranks(4, device="cpu")
@settings(max_examples=5, database=None)
@given(st.integers())
def test_warm_up(world, number):
    body()

@pytest.mark.ranks(4, device="cpu")
@settings(max_examples=1000, database=None)
@given(st.integers())
def test_examples(world, number):
    body()
"""
NO_RANKS = EXAMPLES.replace('@pytest.mark.ranks(4, device="cpu")', "").replace("world, ", "")
WITHOUT_US = ("-p", "no:harness")


def our_file(tests, fresh):
    return HEADER + "".join(OURS.format(index=index, fresh=fresh) for index in range(tests))


def private_megabytes(world):
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == world.size
    return psutil.Process().memory_full_info().uss / 1e6


def compare(work, ours, peer_name, peer, target, unit):
    scale = {"ms": 1000, "s": 1}[unit]
    return (
        work,
        f"{ours * scale:.2f} {unit}",
        f"{peer_name} {peer * scale:.2f} {unit}",
        f"{peer / ours:.1f}x faster",
        f"{target}x: {verdict(peer / ours >= target)}",
    )


def main(rounds=3):
    methods = "".join(f"\n    def test_{index}(self):\n        body()\n" for index in range(100))
    commands = {
        "continuous": (HEADER + CONTINUOUS + methods, *WITHOUT_US),
        "warm": (our_file(100, fresh=False),),
        "spawn": (HEADER + SPAWN, *WITHOUT_US),
        "fresh": (our_file(21, fresh=True),),
        "forked": (HEADER + FORKED, *WITHOUT_US),
        "1,000 examples": (HEADER + EXAMPLES,),
        "1,000 examples, no ranks": ("def body(): pass" + NO_RANKS, *WITHOUT_US),
    }
    jobs = {name: functools.partial(time_pytest, *each) for name, each in commands.items()}
    timings = in_turns(jobs, rounds)
    peer, warm, spawn, fresh, _, examples, _ = timings.values()
    example = examples.each / 1000
    bare = min(
        max(harness.run(seconds_per_all_reduce, 1000, world_size=4, verify=False)) for _ in range(3)
    )
    memory = {size: max(harness.run(private_megabytes, world_size=size)) for size in (4, 64)}
    continuous = "MultiProcContinuousTest"
    print_table(
        ("Work", "Harness", "Peer", "Result", "Target"),
        [
            compare("One more test, fresh", fresh.each, "mp.spawn", spawn.each, 100, "ms"),
            compare("One more test, warm", warm.each, continuous, peer.each, 2, "ms"),
            compare("A 100-test file", warm.whole, continuous, peer.whole, 4, "s"),
            (
                "One more example",
                f"{example * 1000:.2f} ms",
                f"bare all_reduce {bare * 1000:.2f} ms",
                f"{(example - bare) * 1000:.2f} ms above",
                f"3 ms: {verdict(example - bare <= 0.003)}",
            ),
            *(
                (f"Idle rank of {size}", f"{mb:.1f} MB", "", "", f"30 MB: {verdict(mb < 30)}")
                for size, mb in memory.items()
            ),
        ],
    )
    print_table(
        ("One more test", "Time", "Processor time"),
        [
            (name, f"{timing.each * 1000:.1f} ms", f"{timing.processor * 1000:.1f} ms")
            for name, timing in timings.items()
        ],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
