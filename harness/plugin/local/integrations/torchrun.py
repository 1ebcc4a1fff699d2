"""pytest under torchrun: the first process runs the session, and each other node hosts ranks."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from harness import devices
from harness.driver.hosts import Machines
from harness.errors import HarnessError, NodeLost
from harness.plugin.local import settings
from harness.plugin.local.collection import scanning

if TYPE_CHECKING:
    pass

if TYPE_CHECKING:
    from harness.cluster.node import Node

MACHINES = pytest.StashKey[Machines]()
_NODES: "pytest.StashKey[list[Node]]" = pytest.StashKey()


def take_part(config: pytest.Config) -> int | None:
    """Play this process's part under torchrun.

    Returns an exit status, unless this process is to run the session.
    """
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
        config.stash[MACHINES], config.stash[_NODES] = meeting.gather_nodes(launch)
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


def refuse_to_run_apart(session: pytest.Session) -> None:
    """Refuse marked tests under a torchrun that we stayed out of.

    Each node would run the marked tests by itself, and pass with nothing sent between them.
    """
    config = session.config
    if "TORCHELASTIC_RUN_ID" not in os.environ or settings.read_torchrun(config) is not None:
        return
    from harness.cluster import meeting

    launch = meeting.Launch.current()
    if launch and launch.nodes > 1 and any(i.get_closest_marker("ranks") for i in session.items):
        raise pytest.UsageError(
            "there are marked tests, though no file here spells out mark.ranks, so the nodes did "
            "not join. Pass --harness-torchrun=true, or false to run them on each node alone."
        )


def _is_wanted(config: pytest.Config) -> bool:
    """Whether to run one session over torchrun's nodes.

    A project may run a suite of its own kind under torchrun, and then we must stay out of it. Every
    process has to decide alike, before any has imported a test, so this reads the files.
    """
    if (chosen := settings.read_torchrun(config)) is not None:
        return chosen
    roots = (Path(config.invocation_params.dir, each.partition("::")[0]) for each in config.args)
    files = (path for root in roots for path in scanning.files_at(root, config))
    return any(map(scanning.uses_marker, files))
