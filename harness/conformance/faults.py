"""The faults of torch that the suite is known to find. Each must show, until its fix is released.

docs/faults.md has a reproducer for each. They were measured on torch 2.11 to 2.16.
"""

import dataclasses
import fnmatch
from collections.abc import Mapping

import torch

from harness.conformance.report import FAILS, UNSUPPORTED, WRONG, Cell

_ISSUES = "https://github.com/pytorch/pytorch/issues"


@dataclasses.dataclass(frozen=True)
class Fault:
    name: str
    status: str
    cells: Mapping[str, tuple[str, ...]]  # the features, for each pattern of rows
    upstream: int | None = None
    gloo_only: bool = True  # or else it is in torch's Python layers, whatever the backend
    shows_on_sim: bool = True
    fixed_in: str | None = None

    @property
    def link(self) -> str:
        return f"{_ISSUES}/{self.upstream}" if self.upstream else f"docs/faults.md#{self.name}"

    def covers(self, cell: Cell) -> bool:
        if self.fixed_in and torch.__version__ >= self.fixed_in:
            return False
        if (self.gloo_only and not _is_gloo(cell)) or (
            cell.device == "sim" and not self.shows_on_sim
        ):
            return False
        return any(
            cell.feature in features and fnmatch.fnmatchcase(cell.collective, rows)
            for patterns, features in self.cells.items()
            for rows in patterns.split()
        )


_VIEWS = ("transposed", "channels_last", "strided")
_SUBGROUP = ("subgroup", "gradient, subgroup")
_OTHER_OPS = ("gradient, avg", "gradient, other ops")

FAULTS = [
    Fault(
        "strides-ignored",
        WRONG,
        {
            "dist.all_reduce dist.reduce dist.broadcast": ("strided",),
            "ops.all_reduce_ ops.broadcast_": ("strided",),
            "dist.scatter dist.reduce_scatter": _VIEWS,
            "dist.all_to_all_single nn.all_to_all_single": ("channels_last",),
            "nn.scatter nn.gather": ("gradient, strided",),
            "nn.scatter": ("strided",),
        },
        upstream=192920,
    ),
    Fault(
        "transposed-gradient",
        WRONG,
        {"nn.all_gather": ("gradient, transposed",)},
        shows_on_sim=False,
    ),
    Fault("reduce-scratch", WRONG, {"dist.reduce:other_buffers": ("large",)}, upstream=76527),
    Fault(
        "bool-sum",
        WRONG,
        {"*.all_reduce* *.reduce *.reduce_scatter": ("bool",)},
        shows_on_sim=False,  # where a copy back to the CPU makes it 1 again
    ),
    Fault("nan-min-max", WRONG, {"*": ("min and max of nan",)}),
    Fault(
        "stacked-buffers",
        UNSUPPORTED,
        {"*:stacked": ("basic", "subgroup")},
        upstream=178844,
        shows_on_sim=False,
    ),
    Fault(
        "broadcast-gradient",
        WRONG,
        {"nn.broadcast": ("gradient, subgroup",)},
        upstream=130515,
        gloo_only=False,
        fixed_in="2.14",
    ),
    Fault("group-rank-as-root", UNSUPPORTED, {"nn.gather nn.scatter": _SUBGROUP}, gloo_only=False),
    Fault(
        "all-to-all-by-scatter",
        FAILS,
        {
            "nn.all_to_all": (*_SUBGROUP, "uneven", "gradient, uneven"),
            "nn.all_gather": ("gradient, subgroup",),
        },
        shows_on_sim=False,
    ),
    Fault(
        "gradient-ignores-op",
        WRONG,
        {"nn.reduce nn.reduce_scatter": _OTHER_OPS, "nn.all_reduce": _OTHER_OPS[1:]},
        gloo_only=False,
    ),
    Fault("uneven-gradient", FAILS, {"nn.reduce_scatter": ("gradient, uneven",)}, gloo_only=False),
    Fault(
        "avg-gradient",
        UNSUPPORTED,
        {"ops.all_reduce": ("gradient, avg",)},
        upstream=190007,
        gloo_only=False,
        fixed_in="2.14",
    ),
    Fault(
        "permute-counts-elements",
        UNSUPPORTED,
        {"funcol.permute_tensor": ("basic",)},
        gloo_only=False,
    ),
]


def annotate(cell: Cell) -> Cell:
    """With the fault that covers it. That predicts a status only where it has been measured."""
    for fault in FAULTS:
        if fault.covers(cell):
            is_measured = cell.world_size > 1 and cell.device != "cuda" and _is_gloo(cell)
            expected = fault.status if is_measured else None
            return dataclasses.replace(cell, fault=fault.name, link=fault.link, expected=expected)
    return cell


def _is_gloo(cell: Cell) -> bool:
    return all(part.endswith(("gloo", "nccl")) for part in cell.backend.split(",")) and (
        cell.device == "sim" or cell.backend == "gloo" or f"{cell.device}:gloo" in cell.backend
    )
