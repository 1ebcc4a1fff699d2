"""Private parts of the eager collectives in ``torch.distributed``."""

import contextlib

import torch
import torch.distributed as dist

Future = torch._C.Future  # what a work's get_future() returns, which is no torch.futures.Future


def premul_sum(factor: float) -> dist.ReduceOp:
    return dist._make_nccl_premul_sum(factor)


def coalescing(
    group: dist.ProcessGroup, async_op: bool
) -> contextlib.AbstractContextManager[object]:
    """Joins the block's collectives into one. It yields an object to ``wait()`` on."""
    return dist._coalescing_manager(group, async_ops=async_op)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
