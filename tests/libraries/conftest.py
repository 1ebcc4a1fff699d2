import os
import subprocess
import sys

import pytest
import torch.nn.functional as F
from _pytest.runner import runtestprotocol

_HAS_RUN = pytest.StashKey[bool]()  # in the driver
_have_run = set()  # in a rank


def pytest_runtest_protocol(item):
    """Make the first run of a test that uses ``twice``. pytest then makes the second.

    As two tests, the runs could be parted by xdist or by a selection.
    """
    if "twice" in item.fixturenames:
        for report in runtestprotocol(item, log=False, nextitem=item.parent):
            if report.failed:
                item.ihook.pytest_runtest_logreport(report=report)
                return True
        item.stash[_HAS_RUN] = True
    return None


@pytest.fixture
def is_second_run(request):
    return _HAS_RUN in request.node.stash


@pytest.fixture
def twice(request, world, is_second_run):
    """Run a test twice on the same ranks, where its library finds what it cached the first time."""
    if is_second_run:
        assert request.node.nodeid in _have_run, "the ranks were replaced after the first run"
    _have_run.add(request.node.nodeid)


@pytest.fixture
def torchs_own_linear(world):
    """DeepSpeed's ZeRO-3 replaces it for good, which would change the rounding of later tests."""
    linear = F.linear
    yield
    F.linear = linear


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def simulate(tmp_path):
    """Run harness-sim in the test's folder, and return what a run that succeeds has printed."""

    def run(*words):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        variables = {"PATH": path, "OMP_NUM_THREADS": "1", "HF_HOME": str(tmp_path / "hub")}
        result = subprocess.run(
            [sys.executable, "-m", "harness.simulate", *words],
            cwd=tmp_path,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout

    return run
