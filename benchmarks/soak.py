"""Many tests under -n 4 with random faults: are the verdicts right, and is nothing left over?

Run it with: python benchmarks/soak.py [TESTS ...]
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
from measuring import print_table, verdict

# What one rank does in place of its all_reduce, the verdict, and how many of 200 tests have it.
FAULTS = {
    "exception": ("raise KeyError(1)", "KeyError", 6),
    "sigkill": ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL", 3),
    "sigsegv": ("os.kill(os.getpid(), signal.SIGSEGV)", "SIGSEGV", 3),
    "sigstop": ("os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)", "RankTimeout", 2),
    "sleep": ("time.sleep(600)", "RankTimeout", 2),
    "deadlock": ("return", "Deadlock", 3),
    "flood": ("[print('x' * 999_999) for _ in range(100)]", "passed", 1),
    "traceback": ("descend(900)", "RecursionError", 2),
    "server": ("os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)", "fork server", 1),
}
ONLY_ON_SIMCUDA = {
    "race": ("race()", "StreamRace", 2),
    "device": ("torch.ones(2, device='cuda') + torch.ones(2)", "same device", 1),
    "memory": ("torch.empty(2**30, device='cuda')", "OutOfMemoryError", 1),
}
# For harness-sim under torchrun, each once in 2,000 tests: the line of rank 1, and the verdict.
COMMANDS = {
    "simfine": ("pass", "passed"),
    "simrace": ("race()", "StreamRace"),
    "simdeadlock": ("dist.recv(x, 0)", "Deadlock"),
    "simkill": ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
}
VERDICTS = {"fine": "passed"} | {
    name: case[1] for name, case in (FAULTS | ONLY_ON_SIMCUDA | COMMANDS).items()
}
HEADER = """
import os, signal, subprocess, sys, time
import pytest, torch, torch.distributed as dist

def race():
    with torch.cuda.stream(torch.cuda.Stream()):
        made = torch.ones(4, device="cuda")
    made.sum()

def descend(depth):
    if not depth:
        raise RecursionError("y" * 1_000_000)
    (lambda: descend(depth - 3))()
"""
TEST = """
@pytest.mark.ranks({size}, device="{device}", timeout={timeout}, gpu_memory={memory!r})
def test_{index}_{name}(world):
    if world.rank == {culprit}:
        {fault}
    dist.all_reduce(x := torch.ones(1, device=world.device))
    assert x.item() == world.size
"""
SCRIPT = """
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
dist.all_reduce(x := torch.ones(1, device="cuda"))
if dist.get_rank() == 1:
    {fault}
dist.all_reduce(x)
assert x.item() == 4
dist.destroy_process_group()
"""
COMMAND_TEST = """
def test_{index}_{name}(tmp_path):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun += ["--nproc-per-node=2", f"--log-dir={{tmp_path}}", "{name}.py"]
    command = [sys.executable, "-m", "harness.simulate", sys.executable, "-m", *torchrun]
    # torch would leave this folder behind, with or without us.
    environment = {{**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}}
    ended = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=1000)
    if ended.returncode:
        raise RuntimeError({verdict!r} if {verdict!r} in ended.stderr else ended.stderr[-200:])
"""
CONFTEST = """
import json, os, psutil, pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" or report.failed:
        worker = psutil.Process()
        error = call.excinfo and f"{call.excinfo.typename}: {str(call.excinfo.value)[:200]}"
        family = worker.children(recursive=True)
        row = item.originalname, error or "passed", worker.memory_info().rss, worker.num_fds()
        with open(f"worker{os.getpid()}.log", "a") as log:
            print(json.dumps([*row, len(family)]), file=log)
    return report

@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    # A worker keeps each test's report and output for good, with or without us. At 3 MB for a huge
    # traceback, that would hide a leak of ours.
    result = yield
    item._report_sections.clear()
    item.config.pluginmanager.get_plugin("terminalreporter").stats.clear()
    return result
"""


def write_suite(folder, count):
    generator = random.Random(count)
    faults = FAULTS | ONLY_ON_SIMCUDA
    names = [name for name, (*_, share) in faults.items() for _ in range(share * count // 200)]
    names += [*COMMANDS] * max(1, count // 2000)
    names += ["fine"] * (count - len(names))
    generator.shuffle(names)
    tests = []
    for index, name in enumerate(names):
        if name in COMMANDS:
            tests.append(COMMAND_TEST.format(index=index, name=name, verdict=VERDICTS[name]))
            continue
        size = generator.choice([2, 3, 4])
        is_simulated = name in ONLY_ON_SIMCUDA or generator.random() < 1 / 3
        test = TEST.format(
            index=index,
            name=name,
            size=size,
            device="simcuda" if is_simulated else "cpu",
            timeout=1 if VERDICTS[name] == "RankTimeout" else 120,
            memory="1GiB" if name == "memory" else None,
            culprit=generator.randrange(size),
            fault=faults[name][0] if name in faults else "pass",
        )
        tests.append(test)
    for name, (fault, _) in COMMANDS.items():
        (folder / f"{name}.py").write_text(HEADER + SCRIPT.format(fault=fault))
    for start in range(0, count, 100):
        (folder / f"test_{start}.py").write_text(HEADER + "".join(tests[start : start + 100]))
    (folder / "conftest.py").write_text(CONFTEST)


def survivors(token):
    time.sleep(2)
    found = psutil.process_iter(["environ"])
    return [each.pid for each in found if (each.info["environ"] or {}).get("SOAK") == token]


def growth(workers, column):
    """The worst worker's, from the second quarter of its tests to the last."""

    def level(rows, quarter):
        part = rows[quarter * len(rows) // 4 : (quarter + 1) * len(rows) // 4]
        return statistics.quantiles([row[column] for row in part], n=10)[-1]

    return max(level(rows, 3) / level(rows, 1) - 1 for rows in workers if len(rows) > 20)


def soak(count):
    with tempfile.TemporaryDirectory() as root:
        folder, scratch, token = Path(root, "suite"), Path(root, "tmp"), uuid.uuid4().hex
        folder.mkdir()
        scratch.mkdir()
        write_suite(folder, count)
        command = [sys.executable, "-m", "pytest", "-n", "4", "-q", "--basetemp", f"{root}/base"]
        command += ["-p", "no:rerunfailures"]  # which keeps each exception
        environment = {**os.environ, "SOAK": token, "TMPDIR": str(scratch)}
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - started
        workers = [
            [json.loads(line) for line in log.read_text().splitlines()]
            for log in folder.glob("*.log")
        ]
        left = [*survivors(token), *(path.name for path in scratch.iterdir())]
    rows = [row for worker in workers for row in worker]
    wrong = [row[:2] for row in rows if VERDICTS[row[0].split("_")[2]] not in row[1]]
    for name, outcome in wrong:
        print(f"wrong verdict for {name}: {outcome}")
    right = len({row[0] for row in rows} - {name for name, _ in wrong})
    for log in workers:
        print("A worker's MB:", *(row[2] // 10**6 for row in log[:: len(log) // 8 + 1]))
    return seconds, right, left, [growth(workers, column) for column in (2, 3, 4)]


def main(counts):
    results = {count: soak(count) for count in counts}
    rows = [
        (count, f"{seconds:.0f} s", right, left or "nothing", *(f"{g:+.0%}" for g in growths))
        for count, (seconds, right, left, growths) in results.items()
    ]
    print_table(("Tests", "Time", "Right", "Left", "Memory", "Descriptors", "Processes"), rows)
    each = {count: seconds / count for count, (seconds, *_) in results.items()}
    checks = {
        "Every verdict right": all(result[1] == count for count, result in results.items()),
        "Nothing left": not any(result[2] for result in results.values()),
        "Flat": max(results[max(counts)][3]) < 0.1,
    }
    if len(counts) > 1:
        checks["Time grows no faster than the tests"] = each[max(each)] <= 1.1 * each[min(each)]
    print(" ".join(f"{name}: {verdict(is_met)}." for name, is_met in checks.items()))
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main([int(count) for count in sys.argv[1:]] or [200, 2000]))
