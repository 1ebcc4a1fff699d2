import functools
import gc
import importlib.metadata
import sys
import textwrap
import time

import pytest

from harness.collectives.in_driver import monitor
from harness.driver import fleet, supervisor

# Imported here, since pytester forgets the modules that an inner run imports and torch cannot be
# imported twice. And by the fork server, or each new rank would import them with this file.
SHARED = (
    "harness.checks.distinct",
    "harness.checks.ops",
    "harness.checks.placement",
    "harness.checks.sharding",
    "harness.checks.training.checkpoint",
    "harness.checks.training.parity",
    "harness.checks.training.state_dicts",
    "harness.checks.values",
    "harness.conformance",
    "harness.plugin.local.integrations.hypothesis_bridge",
    "harness.rank.preload",
    "harness.strategies",
)
for name in SHARED:
    importlib.import_module(name)
# What many ranks come to import.
SHARED_BY_RANKS = (
    *SHARED,
    "harness.conformance.trial",
    "torch._dynamo.backends.common",
    "torch._dynamo.repro.after_dynamo",
    "torch.distributed.checkpoint._fsspec_filesystem",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
)
PREAMBLE = """\
import os, signal, sys, time, warnings
import pytest, torch, torch.distributed as dist
from hypothesis import assume, event, example, given, note, settings, target, strategies as st
import harness
"""


def pytest_collection_finish(session):
    if len(session.items) > 100:
        fleet.current().warm_up(*SHARED_BY_RANKS)
        gc.freeze()  # or every full collection would walk through torch and the whole suite


@functools.cache
def remembered(read):
    by_path = functools.cache(lambda path: read(importlib.metadata.PathDistribution(path)))
    return lambda it: by_path(it._path) if str(it._path).startswith(sys.prefix) else read(it)


@pytest.fixture
def installed_packages_read_once(monkeypatch):
    """Parsing their metadata is a third of what an inner run of pytest costs."""
    kind = importlib.metadata.PathDistribution
    for name in ("entry_points", "files", "metadata"):
        monkeypatch.setattr(kind, name, property(remembered(getattr(kind, name).fget)))


@pytest.fixture
def pytester(pytester, monkeypatch, installed_packages_read_once):
    """Inner runs keep their order, though pytest-randomly is installed."""
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly")
    return pytester


@pytest.fixture
def searched(monkeypatch, tmp_path):
    """A file that appears once the driver has had every chance to accuse waiting ranks.

    That takes ten searches for a deadlock, and the driver's own delay, in which no rank makes a
    call and two of them wait, or the last one. After a fixed sleep, a busy driver may not have
    looked at all.
    """
    check, times = monitor.Monitor.check, []

    def counting(self, situation, probe):
        before, finding = self._progress, check(self, situation, probe)
        waiting = sum(map(self.may_be_waiting, situation.running))
        is_still = self.is_on and before == self._progress  # it is off while ranks start
        if not is_still or waiting < min(2, len(situation.running)):
            times.clear()
        times.append(time.monotonic())
        if len(times) > 10 and times[-2] - times[0] > monitor._STILL_SECONDS:
            (tmp_path / "searched").touch()
        return finding

    monkeypatch.setattr(monitor.Monitor, "check", counting)
    return tmp_path / "searched"


@pytest.fixture
def time_is_up(monkeypatch, tmp_path):
    """A file that a rank makes when the running task's timeout is to expire."""
    flag = tmp_path / "time is up"

    class LeapingClock(supervisor.Clock):
        def __init__(self):
            super().__init__()
            flag.unlink(missing_ok=True)

        def now(self):
            return super().now() + 3600 * flag.exists()

    monkeypatch.setattr(supervisor, "Clock", LeapingClock)
    return flag


@pytest.fixture
def suite(pytester, monkeypatch):
    """Write a test file, run pytest on it, and return the result."""
    monkeypatch.setenv("COLUMNS", "200")
    pytester.makeini("[pytest]\nharness_devices = cpu\nfilterwarnings = default")

    def run(source, *arguments, own_process=False, plugins=()):
        if source is not None:
            pytester.makepyfile(test_it=PREAMBLE + textwrap.dedent(source))
        if own_process:
            return pytester.runpytest_subprocess(*arguments)
        return pytester.runpytest_inprocess(*arguments, plugins=plugins)

    return run
