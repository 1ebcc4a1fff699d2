"""Llama 3 under ``--shapes-only``: its time and RAM, and its peak beside ``MemTracker``'s.

    python benchmarks/real_size.py [8B] [70B] [405B]

Each is examples/real_size/train.py on 8 ranks for 3 steps, started by torchrun.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measuring import print_table

GIB = 2**30
SCRIPT = Path(__file__).parent.parent / "examples/real_size/train.py"
CARDS = {"8B": [], "70B": ["--gpu-memory", "400GiB"], "405B": ["--gpu-memory", "2000GiB"]}


def memory_of(process):
    """Count pages that processes share once."""
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0


def simulate(size):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--gpus", "8", "--gpu-model", "H100", *CARDS[size], "--shapes-only"]
        flags += ["--report", report := Path(folder, "report.json")]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command = [sys.executable, "-m", "harness.simulate", *flags, *launcher]
        started, ram = time.perf_counter(), 0
        child = psutil.Popen([*command, "--nproc-per-node", "8", SCRIPT, "--size", size])
        while child.is_running():
            ram = max(ram, sum(map(memory_of, [child, *child.children(recursive=True)])))
            psutil.wait_procs([child], 5)  # seldom, since a look takes a core from the ranks
        if (found := json.loads(report.read_text()))["exit_status"]:
            raise SystemExit(f"{size} failed")
        peak = found["ranks"][0]["gpus"][0]["peak_allocated"]
    return time.perf_counter() - started, ram, peak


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
    rows = []
    for size in sys.argv[1:] or CARDS:
        seconds, ram, peak = simulate(size)
        peer = subprocess.run([sys.executable, __file__, "track", size], stdout=subprocess.PIPE)
        tracked = "failed" if peer.returncode else f"{int(peer.stdout.split()[-1]) / GIB:.2f}"
        rows.append((size, f"{seconds:.0f} s", f"{ram / 1e9:.1f} GB", f"{peak / GIB:.2f}", tracked))
    print_table(("model", "time", "RAM in all", "peak allocated, GiB", "by MemTracker"), rows)


if __name__ == "__main__":
    main()
