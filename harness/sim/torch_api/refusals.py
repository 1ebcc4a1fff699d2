"""The parts of ``torch.cuda`` that need a real GPU. Each says what is missing, and what to do."""

import functools
import sys
from typing import Any, NamedTuple, NoReturn

import torch

from harness.sim.machine import limits


class _Lack(NamedTuple):
    what: str
    advice: str
    names: str  # under torch.cuda; not every version of torch has them all


_LACKS = (
    _Lack(
        "other allocator",
        "Use the default allocator",
        "HostMemPool CUDAPluggableAllocator LocalizedAllocator change_current_allocator",
    ),
    _Lack(
        "sensors to read",
        "Leave the reading out",
        "clock_rate memory_usage power_draw temperature utilization",
    ),
    _Lack(
        "CUDA driver or libraries",
        "Use torch's own ops",
        """
        current_blas_handle current_solver_handle GreenContext GreenContext.create gds.GdsFile
        gds.gds_register_buffer gds.gds_deregister_buffer jiterator._JittedFunction.__call__
        tunable.enable tunable.tuning_enable
        nccl.unique_id nccl.init_rank export_dot export_graph_data
        """,
    ),
)


def _refuse(name: str, lack: _Lack) -> None:
    *path, last = name.split(".")
    owner: Any = torch.cuda
    for part in path:
        owner = getattr(owner, part, None)
    if not hasattr(owner, last):
        return
    real = getattr(owner, last)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise limits.refusal(f"torch.cuda.{name}", lack.what, lack.advice)

    if isinstance(real, type):  # it stays a class, for isinstance and annotations
        real.__new__ = staticmethod(refuse)  # type: ignore[method-assign]
        return
    functools.update_wrapper(refuse, getattr(owner, last))
    for each in (owner, sys.modules.get(real.__module__)):
        if getattr(each, last, None) is real:
            setattr(each, last, refuse)


def install() -> None:
    for lack in _LACKS:
        for name in lack.names.split():
            _refuse(name, lack)
