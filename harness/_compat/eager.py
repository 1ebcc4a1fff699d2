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
    """Find it where an older torch shows it: in the options that the group's method was given."""
    frame: FrameType | None = sys._getframe(1)  # in its own locals, a frame would outlive the call
    while frame is not None:
        filename = frame.f_code.co_filename
        given: Any = ()
        if filename.startswith(PACKAGE_ROOT):  # as a wrapper around that method is
            given = frame.f_locals.get("args", ())
        elif filename == dist.distributed_c10d.__file__:
            given = [value for name, value in frame.f_locals.items() if name.endswith("opts")]
        for each in given:
            if type(op := getattr(each, "reduceOp", each)) is dist.ReduceOp:
                return op
        frame = frame.f_back
    return None


def coalescing(
    group: dist.ProcessGroup, async_op: bool
) -> contextlib.AbstractContextManager[object]:
    """Joins the block's collectives into one. It yields an object to ``wait()`` on."""
    return dist._coalescing_manager(group, async_ops=async_op)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
