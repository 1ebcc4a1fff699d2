"""2,000 tests under -n 4 with random faults: are the verdicts right, and is nothing left over?

Run it with: python benchmarks/soak.py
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
HEADER = """
import os, signal, time
import pytest, torch, torch.distributed as dist

def descend(depth):
    if not depth:
        raise RecursionError("y" * 1_000_000)
    (lambda: descend(depth - 3))()
"""
TEST = """
@pytest.mark.ranks({size}, device="cpu", timeout={timeout})
def test_{index}_{name}(world):
    if world.rank == {culprit}:
        {fault}
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == world.size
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
"""


def write_suite(folder, count):
    generator = random.Random(count)
    names = [name for name, (*_, share) in FAULTS.items() for _ in range(share * count // 200)]
    names += ["fine"] * (count - len(names))
    generator.shuffle(names)
    tests = []
    for index, name in enumerate(names):
        size = generator.choice([2, 3, 4])
        fault, expected, _ = FAULTS.get(name, ("pass", "passed", 0))
        timeout = 1 if expected == "RankTimeout" else 120
        fields = {"index": index, "name": name, "size": size, "timeout": timeout, "fault": fault}
        tests.append(TEST.format(culprit=generator.randrange(size), **fields))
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
    wrong = [
        row[:2] for row in rows if FAULTS.get(row[0].split("_")[2], ("", "passed"))[1] not in row[1]
    ]
    for name, outcome in wrong:
        print(f"wrong verdict for {name}: {outcome}")
    right = len({row[0] for row in rows} - {name for name, _ in wrong})
    return seconds, right, left, [growth(workers, column) for column in (2, 3, 4)]


def main():
    (short, *_), (long, *_) = results = [soak(count) for count in (200, 2000)]
    rows = [
        (count, f"{seconds:.0f} s", right, left or "nothing", *(f"{g:+.0%}" for g in growths))
        for count, (seconds, right, left, growths) in zip((200, 2000), results, strict=True)
    ]
    print_table(("Tests", "Time", "Right", "Left", "Memory", "Descriptors", "Processes"), rows)
    is_right = [result[1] for result in results] == [200, 2000]
    is_clean = not any(result[2] for result in results)
    is_flat, is_linear = max(results[1][3]) < 0.1, long <= 11 * short
    print(f"Every verdict right: {verdict(is_right)}. Nothing left: {verdict(is_clean)}.")
    print(f"Flat: {verdict(is_flat)}. {long / short:.1f} times the time: {verdict(is_linear)}.")
    return 0 if is_right and is_clean and is_flat and is_linear else 1


if __name__ == "__main__":
    sys.exit(main())
