"""Test sharded PyTorch code on real ranks.

Names load on first use, so that importing this package, or its pytest plugin, never imports torch.
"""

import importlib
from typing import TYPE_CHECKING

from harness.errors import (
    CollectiveHazard,
    CollectiveMismatch,
    CollectiveWarning,
    Deadlock,
    DeviceUnavailable,
    DrawMismatch,
    HarnessError,
    HarnessWarning,
    NodeLost,
    PicklingError,
    RankCrash,
    RankTimeout,
    StreamRace,
    TrainingMismatch,
)

if TYPE_CHECKING:
    from harness import reference, strategies
    from harness.checks.collective import check_collective
    from harness.checks.distinct import assert_distinct
    from harness.checks.memory import MemoryUse, assert_peak_memory, watch_memory
    from harness.checks.ops import OpReport, check_op
    from harness.checks.placement import assert_on_device
    from harness.checks.sharding import assert_well_sharded
    from harness.checks.strays import watch_devices
    from harness.checks.training.checkpoint import check_checkpoint
    from harness.checks.training.engine import Engine
    from harness.checks.training.parity import check_training
    from harness.checks.training.report import TrainingReport
    from harness.checks.training.state_dicts import check_state_dict
    from harness.checks.values import assert_matches, assert_replicated
    from harness.collectives.recording import CollectiveLog
    from harness.fixture_decorators import on_driver, on_ranks
    from harness.rank.world import World
    from harness.samples.collective_call import CollectiveCall
    from harness.spawn import RankPool, configure, run

__all__ = [
    "CollectiveCall",
    "CollectiveHazard",
    "CollectiveLog",
    "CollectiveMismatch",
    "CollectiveWarning",
    "Deadlock",
    "DeviceUnavailable",
    "DrawMismatch",
    "Engine",
    "HarnessError",
    "HarnessWarning",
    "MemoryUse",
    "NodeLost",
    "OpReport",
    "PicklingError",
    "RankCrash",
    "RankPool",
    "RankTimeout",
    "StreamRace",
    "TrainingMismatch",
    "TrainingReport",
    "World",
    "assert_distinct",
    "assert_matches",
    "assert_on_device",
    "assert_peak_memory",
    "assert_replicated",
    "assert_well_sharded",
    "check_checkpoint",
    "check_collective",
    "check_op",
    "check_state_dict",
    "check_training",
    "configure",
    "on_driver",
    "on_ranks",
    "reference",
    "run",
    "strategies",
    "watch_devices",
    "watch_memory",
]

_SUBMODULES = ("reference", "strategies")
_HOMES = {
    "CollectiveCall": "samples.collective_call",
    "CollectiveLog": "collectives.recording",
    "Engine": "checks.training.engine",
    "MemoryUse": "checks.memory",
    "OpReport": "checks.ops",
    "RankPool": "spawn",
    "TrainingReport": "checks.training.report",
    "World": "rank.world",
    "assert_distinct": "checks.distinct",
    "assert_matches": "checks.values",
    "assert_on_device": "checks.placement",
    "assert_peak_memory": "checks.memory",
    "assert_replicated": "checks.values",
    "assert_well_sharded": "checks.sharding",
    "check_checkpoint": "checks.training.checkpoint",
    "check_collective": "checks.collective",
    "check_op": "checks.ops",
    "check_state_dict": "checks.training.state_dicts",
    "check_training": "checks.training.parity",
    "configure": "spawn",
    "on_driver": "fixture_decorators",
    "on_ranks": "fixture_decorators",
    "run": "spawn",
    "watch_devices": "checks.strays",
    "watch_memory": "checks.memory",
}

if not TYPE_CHECKING:  # or type checkers would accept every misspelt name

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"harness.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"harness.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'harness' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
