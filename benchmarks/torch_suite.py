"""The NCCL tests that come with torch, unchanged, under harness-sim.

Run it with: python benchmarks/torch_suite.py [--gpus N] [--spawn] [pytest's arguments, such as -k]

torch's wheel has the tests, in torch.testing._internal.distributed.distributed_test, but not the
class that starts their ranks. That is written here. It takes them from a fork server, which saves
each rank the imports. With --spawn it calls torch's own _spawn_processes, and takes far longer.
Tests that fail for a race in torch's own code are run once more, with races allowed.
"""

import argparse
import collections
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from measuring import print_table, verdict

TARGET = 0.95
ALLOW_RACES = ["--allow-hazards", "stream-race,early-free,missing-wait"]
TEST_FILE = """
import multiprocessing
import os

from torch.testing._internal.distributed import distributed_test as suite

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.tensor"])


class Rank(SERVER.Process):
    def start(self):
        self.variables = dict(os.environ)  # the server's are those of the first test
        super().start()

    def run(self):
        os.environ.update(self.variables)
        super().run()


class TestNccl(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        if os.environ["START_METHOD"] == "spawn":
            self._spawn_processes()
        else:
            self._start_processes(Rank)
"""


def run_suite(given, pytest_arguments, flags=()):
    """Returns pytest's test cases, and harness-sim's own output."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_nccl.py").write_text(TEST_FILE)
        Path(folder, "barrier").mkdir()
        variables = {
            "BACKEND": "nccl",
            "WORLD_SIZE": str(given.gpus),
            "TEMP_DIR": folder,
            "START_METHOD": "spawn" if given.spawn else "forkserver",
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, "-m", "harness.simulate", "--gpus", str(given.gpus), *flags]
        command += [sys.executable, "-m", "pytest", "-p", "no:randomly", "--junitxml=report.xml"]
        result = subprocess.run(
            [*command, *pytest_arguments],
            cwd=folder,
            env=os.environ | variables,
            stdout=None if given.verbose else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        if given.verbose:
            print(result.stderr)
        return list(ElementTree.parse(Path(folder, "report.xml")).iter("testcase")), result.stderr


def tally(cases, output):
    """Returns how many passed, each failure's problem by name, and the reasons for skips."""
    # A fault fails the command, so it counts against a test that pytest has passed.
    faults = dict(re.findall(r"^harness-sim: .*? in \S+::(test_\w+): (.*)", output, re.MULTILINE))
    passed, failed, skipped = 0, {}, collections.Counter()
    for case in cases:
        name = case.get("name")
        problems = [each.text for each in case if each.tag in ("failure", "error")]
        if name in faults or problems:
            errors = re.findall(r"^E +(\w+Error: .*)", "".join(problems[:1]), re.MULTILINE)
            failed[name] = faults.get(name) or (errors or problems)[-1]
        elif (skip := case.find("skipped")) is not None:
            skipped[skip.get("message")] += 1
        else:
            passed += 1
    return passed, failed, skipped


def row(checks, passed, failed, skipped):
    share = passed / max(1, passed + failed)
    return checks, passed, failed, skipped, f"{share:.1%}", f"95%: {verdict(share >= TARGET)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--gpus", type=int, default=2)
    parser.add_argument("--spawn", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="show what pytest prints")
    given, pytest_arguments = parser.parse_known_args()
    passed, failed, skipped = tally(*run_suite(given, pytest_arguments))
    rows = [row("All", passed, len(failed), skipped.total())]
    if racy := [name for name, problem in failed.items() if problem.startswith("StreamRace")]:
        ids = [f"test_nccl.py::TestNccl::{name}" for name in racy]
        more = tally(*run_suite(given, ids, ALLOW_RACES))[0]
        rows.append(row("Races allowed", passed + more, len(failed) - more, skipped.total()))
    print_table(("Checks", "Passed", "Failed", "Skipped", "Of those run", "Target"), rows)
    for name, problem in failed.items():
        print(f"failed: {name}: {problem[:200]}")
    for reason, count in skipped.most_common():
        print(f"skipped {count}: {reason}")


if __name__ == "__main__":
    main()
