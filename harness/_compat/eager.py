"""Private parts of the eager collectives in ``torch.distributed``."""

import contextlib
import sys
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from harness._util import PACKAGE_ROOT

Future = torch._C.Future  # what a work's get_future() returns, which is no torch.futures.Future


def premul_sum(factor: float) -> dist.ReduceOp:
    return dist._make_nccl_premul_sum(factor)


def premul_factor(boxed: object) -> float | torch.Tensor | None:
    """Return the factor of a dispatched ``PREMUL_SUM``, or None if this torch cannot tell."""
    unbox = vars(dist.ReduceOp).get("unbox")
    op: Any = unbox(boxed) if unbox else _op_of_caller()
    return None if op is None else op.__getstate__()[1]


def _op_of_caller() -> object:
    """Find the ``ReduceOp`` in the calling frame of ``torch.distributed``.

    An older torch shows it only in the options that its own function has just made.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE_ROOT):
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename != dist.distributed_c10d.__file__:
        return None
    options = (value for name, value in frame.f_locals.items() if name.endswith("opts"))
    return next((each.reduceOp for each in options if hasattr(each, "reduceOp")), None)


def coalescing(
    group: dist.ProcessGroup, async_op: bool
) -> contextlib.AbstractContextManager[object]:
    """Joins the block's collectives into one. It yields an object to ``wait()`` on."""
    return dist._coalescing_manager(group, async_ops=async_op)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
