import functools
import gc
import importlib.metadata
import sys
import textwrap

import pytest

from harness.driver import fleet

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
