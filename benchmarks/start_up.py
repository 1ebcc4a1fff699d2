"""What harness-sim adds to a process's start, and how soon it reports a deadlock.

Run it with: python benchmarks/start_up.py
"""

import json
import os
import subprocess
import sys
import time

from measuring import print_table, verdict

RUNS = 5
HARNESS_SIM = [sys.executable, "-m", "harness.simulate"]
# It runs under the command, so that the command's own start is not counted for each process.
SIDE_BY_SIDE = """
import json, os, subprocess, sys, time
plain, source, runs = json.load(sys.stdin)
def seconds(variables):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", source], env=variables, check=True)
    return time.perf_counter() - started
print(json.dumps([*map(min, zip(*[(seconds(plain), seconds(None)) for _ in range(runs)]))]))
"""
DEADLOCK = """
import os, tempfile, time, torch, torch.distributed as dist
with tempfile.TemporaryDirectory() as folder:
    children = []
    for rank in range(2):
        if pid := os.fork():
            children.append(pid)
            continue
        dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=2)
        x = torch.ones(1, device=rank)
        os.write(1, b"%f " % time.time())
        dist.recv(x, 1 - rank)
        x.cpu()
    for pid in children:
        os.waitpid(pid, 0)
    print(time.time())
"""


def under_harness_sim(source, given=""):
    command = [*HARNESS_SIM, sys.executable, "-c", source]
    return subprocess.run(command, input=given, capture_output=True, text=True)


def the_command_itself():
    started = time.perf_counter()
    subprocess.run([*HARNESS_SIM, "true"], capture_output=True, check=True)
    return time.perf_counter() - started


def main():
    rows = []
    for name, source, target in (("No torch", "", None), ("import torch", "import torch", 0.5)):
        given = json.dumps([dict(os.environ), source, RUNS])
        plain, simulated = json.loads(under_harness_sim(SIDE_BY_SIDE, given).stdout)
        judged = f"{target} s: {verdict(simulated - plain < target)}" if target else ""
        times = (f"{each:.3f} s" for each in (plain, simulated, simulated - plain))
        rows.append((name, *times, judged))
    once = min(the_command_itself() for _ in range(RUNS))
    rows.append(("The command itself, once", "", "", f"{once:.3f} s", ""))
    result = under_harness_sim(DEADLOCK)
    assert "Deadlock" in result.stderr, result.stderr
    *entered, ended = map(float, result.stdout.split())
    delay = ended - max(entered)
    rows.append(("Deadlock to ended ranks", "", f"{delay:.3f} s", "", f"2 s: {verdict(delay < 2)}"))
    print_table(("Process", "Plain", "harness-sim", "Added", "Target"), rows)


if __name__ == "__main__":
    main()
