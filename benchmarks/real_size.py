"""Llama 3 under ``--shapes-only``: its time and RAM, and its peak beside ``MemTracker``'s.

    python benchmarks/real_size.py [8B] [70B] [405B] [1024]

A size is examples/real_size/train.py on 8 ranks for 3 steps, started by torchrun. 1024 is the 405B
model for 2 steps on that many ranks, as FSDP by tensor parallelism, of which two ranks run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measuring import print_table, verdict

GIB = 2**30
SCRIPT = Path(__file__).parent.parent / "examples/real_size/train.py"
CARDS = {"8B": [], "70B": ["--gpu-memory", "400GiB"], "405B": ["--gpu-memory", "2000GiB"]}


def memory_of(process):
    """Count pages that processes share once."""
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0


def simulate(*words):
    """Return the wall and CPU seconds, the RAM in all, and rank 0's peak."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--gpu-model", "H100", "--shapes-only"]
        flags += ["--report", report := Path(folder, "report.json")]
        before, started, ram = sum(os.times()[2:4]), time.perf_counter(), 0
        child = psutil.Popen([sys.executable, "-m", "harness.simulate", *flags, *words])
        while child.is_running():
            ram = max(ram, sum(map(memory_of, [child, *child.children(recursive=True)])))
            psutil.wait_procs([child], 2)  # seldom, since a look takes a core from the ranks
        if (found := json.loads(report.read_text()))["exit_status"]:
            raise SystemExit(f"{words} failed")
        peak = found["ranks"][0]["gpus"][0]["peak_allocated"]
    return time.perf_counter() - started, sum(os.times()[2:4]) - before, ram, peak


def on_8_ranks(size):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    script = ["--nproc-per-node", "8", SCRIPT, "--size", size]
    figures = simulate("--gpus", "8", *CARDS[size], *torchrun, *script)
    peer = subprocess.run([sys.executable, __file__, "track", size], stdout=subprocess.PIPE)
    tracked = "failed" if peer.returncode else f"{int(peer.stdout.split()[-1]) / GIB:.2f}"
    return size, *show(*figures), tracked


def on_1024_ranks():
    script = [SCRIPT, "--size", "405B", "--tp", "8", "--steps", "2"]
    seconds, _, ram, _ = figures = simulate("--world-size", "1024", sys.executable, *script)
    print(f"1,024 ranks in 3 minutes: {verdict(seconds <= 180)}. In 2 GB: {verdict(ram <= 2e9)}.")
    return "405B on 1,024", *show(*figures), ""


def show(seconds, cpu_seconds, ram, peak):
    return f"{seconds:.0f} s", f"{cpu_seconds:.0f} s", f"{ram / 1e9:.1f} GB", f"{peak / GIB:.2f}"


def track(size):
    """Run the same step on fake tensors under torch's MemTracker, as one of 8 fake ranks."""
    sys.path.insert(0, str(SCRIPT.parent))
    import torch
    import train
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    mesh = torch.distributed.init_device_mesh("cpu", (8,))
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, optimizer = train.build(size, mesh)
        ids = torch.randint(train.VOCABULARY, (1, train.LENGTH))
        with (tracker := FSDPMemTracker(model, optimizer)):
            for _ in range(2):
                tracker.reset_mod_stats()
                model(ids, labels=ids).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    print(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])


def main():
    if sys.argv[1:2] == ["track"]:
        track(sys.argv[2])
        return
    names = sys.argv[1:] or [*CARDS, "1024"]
    rows = [on_1024_ranks() if name == "1024" else on_8_ranks(name) for name in names]
    print_table(("model", "time", "CPU", "RAM in all", "peak allocated, GiB", "MemTracker"), rows)


if __name__ == "__main__":
    main()
