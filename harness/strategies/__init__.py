"""Hypothesis strategies for sharded code. They draw CPU tensors; move those to ``world.device``."""

from harness.samples.layouts import laid_out
from harness.strategies.collectives import collective_calls
from harness.strategies.fsdp import FsdpConfig, fsdp_configs, state_dict_settings
from harness.strategies.sharding import mesh_shapes, placements, sharding_specs, splits, subgroups
from harness.strategies.values import dtypes, layouts, shapes, tensors

__all__ = [
    "FsdpConfig",
    "collective_calls",
    "dtypes",
    "fsdp_configs",
    "laid_out",
    "layouts",
    "mesh_shapes",
    "placements",
    "shapes",
    "sharding_specs",
    "splits",
    "state_dict_settings",
    "subgroups",
    "tensors",
]
