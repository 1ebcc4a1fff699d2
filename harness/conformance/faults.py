"""The faults of torch that the suite is known to find. Each must show, until its fix is released.

docs/faults.md has a reproducer for each. They were measured on torch 2.11 to 2.16.
"""

import dataclasses
import fnmatch
from collections.abc import Mapping

import torch

from harness import backends, devices
from harness.conformance.report import FAILS, UNSUPPORTED, WRONG, Cell

_ISSUES = "https://github.com/pytorch/pytorch/issues"

Cells = Mapping[str, tuple[str, ...]]  # the features, for each pattern of rows


@dataclasses.dataclass(frozen=True)
class Fault:
    """One fault of torch: the cells that it shows in, and the status that it gives them."""

    name: str
    status: str
    cells: Cells
    upstream: int | None = None
    gloo_only: bool = True  # or else it is in torch's Python layers, whatever the backend
    shows_on_simcuda: bool = False  # for a fault of gloo's: NCCL has it too, and it is simulated
    fixed_in: str | None = None
    on_nccl: Cells = dataclasses.field(default_factory=dict)  # going by torch's source

    @property
    def link(self) -> str:
        return f"{_ISSUES}/{self.upstream}" if self.upstream else f"docs/faults.md#{self.name}"

    def covers(self, cell: Cell) -> bool:
        if self.fixed_in and torch.__version__ >= self.fixed_in:
            return False
        if self.gloo_only and _traits(cell).is_simulated:
            return self.shows_on_simcuda and _is_among(cell, self.on_nccl)
        if self.gloo_only and _traits(cell) != backends.GLOO:
            return _traits(cell) == backends.NCCL and _is_among(cell, self.on_nccl)
        return _is_among(cell, self.cells)


def _is_among(cell: Cell, cells: Cells) -> bool:
    return any(
        cell.feature in features and fnmatch.fnmatchcase(cell.collective, rows)
        for patterns, features in cells.items()
        for rows in patterns.split()
    )


_VIEWS = ("transposed", "channels_last", "strided")
_SUBGROUP = ("subgroup", "gradient, subgroup")
_OTHER_OPS = ("gradient, avg", "gradient, other ops")
_NAN_EXTREMES = {"*": ("min and max of nan",)}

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
        on_nccl={
            "dist.gather* dist.scatter dist.reduce_scatter_* nn.gather nn.scatter": _VIEWS,
            "dist.all_gather* dist.all_to_all* nn.all_gather nn.all_to_all*": ("channels_last",),
            "nn.scatter nn.gather": ("gradient, strided", "gradient, transposed"),
        },
    ),
    Fault("transposed-gradient", WRONG, {"nn.all_gather": ("gradient, transposed",)}),
    Fault("reduce-scratch", WRONG, {"dist.reduce:other_buffers": ("large",)}, upstream=76527),
    Fault("bool-sum", WRONG, {"*.all_reduce* *.reduce *.reduce_scatter": ("bool",)}),
    Fault("nan-min-max", WRONG, _NAN_EXTREMES, on_nccl=_NAN_EXTREMES, shows_on_simcuda=True),
    Fault("stacked-buffers", UNSUPPORTED, {"*:stacked": ("basic", "subgroup")}, upstream=178844),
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
    """Mark the cell with the fault that covers it, which predicts a status only where measured."""
    for fault in FAULTS:
        if fault.covers(cell):
            is_gloo = _traits(cell) == backends.GLOO
            is_on_host = is_gloo and not devices.named(cell.device).is_accelerator
            is_measured = cell.world_size > 1 and (is_on_host or _traits(cell).is_simulated)
            expected = fault.status if is_measured else None
            return dataclasses.replace(cell, fault=fault.name, link=fault.link, expected=expected)
    return cell


def _traits(cell: Cell) -> backends.Backend:
    """Return the traits of the backend that carries the cell's tensors."""
    kind, names = devices.named(cell.device), backends.names_in(cell.backend)
    own = names.get(kind.device_type) or [*names.values()][-1]
    return kind.traits(own)
