import textwrap

import pytest

# pytester forgets the modules that an inner run imports, and torch cannot be imported twice.
import harness.checks.ops
import harness.checks.placement
import harness.checks.sharding
import harness.checks.training.checkpoint
import harness.checks.training.state_dicts
import harness.checks.values
import harness.conformance
import harness.plugin.local.hypothesis_bridge
import harness.rank.preload
import harness.strategies  # noqa: F401
from harness.driver import fleet

# What many test files import, and each new rank would otherwise import again.
SHARED_BY_RANKS = (
    "harness.checks.ops",
    "harness.checks.training.checkpoint",
    "harness.conformance.trial",
    "harness.strategies",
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


@pytest.fixture
def pytester(pytester, monkeypatch):
    """Inner runs keep their order, though pytest-randomly is installed."""
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:randomly")
    return pytester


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
