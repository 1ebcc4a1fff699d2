import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

# Ranks are forked, so that a program of many jobs imports torch once.
PREAMBLE = """\
import datetime, os, sys, time, unittest, torch, torch.distributed as dist

def start(function, size=2, backend="nccl", **options):
    def as_rank(rank):
        os.environ["PYTEST_CURRENT_TEST"] = f"{function.__name__} (call)"
        given = {"init_method": f"file://{os.getcwd()}/{function.__name__}", **options}
        dist.init_process_group(backend, rank=rank, world_size=size, **given)
        torch.cuda.set_device(rank)
        function(rank)

    context = torch.multiprocessing.get_context("fork")
    ranks = [context.Process(target=as_rank, args=(rank,)) for rank in range(size)]
    for process in ranks:
        process.start()
    return ranks

def finish(name, ranks):
    for process in ranks:
        process.join()
    print(name, *(process.exitcode for process in ranks), flush=True)

def job(function, **options):
    finish(function.__name__, start(function, **options))

"""


class Machine:
    """A folder in which to run harness-sim."""

    def __init__(self, folder):
        self.folder = folder
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self.variables = {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1"}
        for name in ("PYTEST_CURRENT_TEST", "CUDA_VISIBLE_DEVICES"):
            self.variables.pop(name, None)

    def write(self, name, source):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(source))

    def start(self, *words, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "harness.simulate", *words]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.variables, text=True, **pipes, **options
        )

    def run(self, *words, stdin=""):
        with self.start(*words) as process:
            try:
                output = process.communicate(stdin, timeout=300)
            finally:
                process.terminate()
        return subprocess.CompletedProcess(words, process.returncode, *output)

    def run_jobs(self, source, *flags):
        self.write("program.py", PREAMBLE + textwrap.dedent(source))
        return self.run(*flags, "python", "program.py")

    def line_of(self, text):
        """As a report names it."""
        lines = (self.folder / "program.py").read_text().splitlines()
        (number,) = (n for n, line in enumerate(lines, 1) if text in line)
        return f"program.py:{number}"


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
