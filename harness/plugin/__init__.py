"""The pytest plugin's entry point. Loading it imports neither torch nor Hypothesis."""

import sys
from collections.abc import Generator
from typing import Any

import pytest

from harness._util import offers
from harness.driver.hosts import Machines
from harness.plugin.local import settings
from harness.plugin.local.collection import head_start
from harness.plugin.local.collection.testcases import (  # noqa: F401
    TestCases,
    _harness_test_case,
    _harness_test_class,
)
from harness.plugin.local.fixtures import placement
from harness.plugin.local.hooks import Plugin
from harness.plugin.local.integrations import torchrun
from harness.plugin.local.integrations.debugging import Debugging
from harness.plugin.local.integrations.snapshots import SnapshotWriter
from harness.plugin.local.integrations.timeouts import TimeoutPauser
from harness.plugin.local.reporting.hardware import Hardware
from harness.plugin.local.reporting.replay import ReplayCommands


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    sys.path.extend(offers.folders(settings.read_packages(early_config)))
    head_start.before_conftests(early_config)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    return torchrun.take_part(config)


@pytest.hookimpl(wrapper=True, specname="pytest_cmdline_main")
def pytest_cmdline_main_ending_the_nodes(config: pytest.Config) -> Generator[None, Any, Any]:
    """Dismiss the other nodes.

    This comes last, since torchrun may stop this process once one fails.
    """
    status = pytest.ExitCode.USAGE_ERROR
    try:
        return (status := (yield))
    finally:
        torchrun.dismiss_nodes(config, int(status))


def pytest_collection_finish(session: pytest.Session) -> None:
    torchrun.refuse_to_run_apart(session)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*sizes, device=None, backend=None, init=True, timeout=120, fresh=False, "
        "verify=None, same_line=False, allow_hazards=(), check_leaks=False, share_gpu=False, "
        "gpu_model=None, gpu_memory=None, "
        "shapes_only=False, routing='balanced', nodes=1, inductor=None, faults=()): "
        "run the test's body on that many ranks, once for each size and device.",
    )
    chosen, machines = settings.read(config), config.stash.get(torchrun.MACHINES, Machines())
    snapshots, timeouts = SnapshotWriter(), TimeoutPauser()
    hooks = Plugin(config, chosen, snapshots)
    hooks.state.fleet.machines = machines
    hooks.state.fleet.gpus.waiting = timeouts.stopped
    for name, plugin in {
        "snapshots": snapshots,
        "timeouts": timeouts,
        "hooks": hooks,
        "head-start": head_start.HeadStart(config, chosen, hooks.state.fleet),
        "test-cases": TestCases(chosen),
        "debugging": Debugging(config, hooks.state),
        "hardware": Hardware(chosen, machines),
        "replay": ReplayCommands(chosen),
    }.items():
        config.pluginmanager.register(plugin, f"harness-{name}")
    if chosen.trace is not None:
        from harness.plugin.local.reporting.traces import Traces

        config.pluginmanager.register(Traces(chosen.trace, hooks.state.fleet), "harness-traces")


@pytest.fixture(scope="session")
def world() -> object:
    """This rank's ``harness.World``, in a test marked with ``@pytest.mark.ranks``."""
    return placement.WORLD
