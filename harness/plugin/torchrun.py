"""pytest under torchrun: the first process runs the session, and each other node hosts ranks."""

import fnmatch
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from harness import devices
from harness.driver.hosts import Site
from harness.errors import HarnessError, NodeLost
from harness.plugin import marker, settings

SITE = pytest.StashKey[Site]()
_NODES = pytest.StashKey[list[Any]]()


def take_part(config: pytest.Config) -> int | None:
    """An exit status, unless this process is to run the session."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or not _is_wanted(config):
        return None
    from harness.cluster import meeting

    if (launch := meeting.Launch.current()) is None:
        return None
    if launch.local_rank:  # the marker says how many ranks a test has, so one process will do
        return pytest.ExitCode.OK
    if launch.nodes > 1 and config.getoption("numprocesses", None):
        raise pytest.UsageError("over several nodes, tests run one at a time. Pass -n 0.")
    try:
        if launch.node:
            return meeting.join(launch)
        config.stash[SITE], config.stash[_NODES] = meeting.gather_nodes(launch)
    except NodeLost as error:
        print(f"harness: {error}", file=sys.stderr)
        return pytest.ExitCode.INTERRUPTED
    except HarnessError as error:
        raise pytest.UsageError(str(error)) from None
    # Or a program that a test starts would take itself for one of torchrun's.
    for name in devices.rank_variables(devices.Seat(0, 1, 0, 1), "", 0):
        os.environ.pop(name, None)
    return None


def dismiss_nodes(config: pytest.Config, exit_status: int) -> None:
    for node in config.stash.get(_NODES, ()):
        node.dismiss(exit_status)


def _is_wanted(config: pytest.Config) -> bool:
    """A project may run a suite of its own kind under torchrun, and then we must stay out of it.

    Every process has to decide alike, before any has imported a test, so this reads the files.
    """
    if (chosen := settings.read_torchrun(config)) is not None:
        return chosen
    roots = (Path(config.invocation_params.dir, each.partition("::")[0]) for each in config.args)
    ignored = config.getini("norecursedirs")
    return any(marker.is_used_in(path) for root in roots for path in _sources(root, ignored))


def _sources(root: Path, ignored: list[str]) -> Iterator[Path]:
    yield root
    for folder, children, files in os.walk(root):
        if "pyvenv.cfg" in files:
            children.clear()
            continue
        children[:] = [c for c in children if not any(fnmatch.fnmatch(c, p) for p in ignored)]
        yield from (Path(folder, name) for name in files if name.endswith(".py"))
