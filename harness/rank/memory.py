"""Reading a device's memory counter once nothing transient is left in it."""

import gc
import time
from typing import Any

import torch

_LET_GO_SECONDS = 0.5


def allocated_everywhere(accelerator: Any) -> int:
    return sum(map(accelerator.memory_allocated, range(accelerator.device_count())))


def settled_memory(accelerator: Any, *, everywhere: bool = False) -> int:
    gc.collect()
    if _is_real_cuda(accelerator):
        accelerator.synchronize()
        torch._C._cuda_clearCublasWorkspaces()  # the first matmul allocates them, for good
    return allocated_everywhere(accelerator) if everywhere else int(accelerator.memory_allocated())


def growth_since(before: int, accelerator: Any) -> int:
    """The bytes that stay allocated on all devices beyond ``before``.

    A backend's thread wakes a call's waiter first, and lets go of the call's tensors afterwards.
    """
    give_up = time.monotonic() + _LET_GO_SECONDS
    if settled_memory(accelerator, everywhere=True) <= before:
        return 0
    while allocated_everywhere(accelerator) > before and time.monotonic() < give_up:
        time.sleep(0.002)
    return max(0, settled_memory(accelerator, everywhere=True) - before)


def memory_with_workspaces(accelerator: Any) -> int:
    """Once cuBLAS has its tens of megabytes again, for this thread and for backward's."""
    if _is_real_cuda(accelerator):
        with torch.inference_mode(False), torch.enable_grad():
            square = torch.ones(8, 8, device="cuda", requires_grad=True)
            torch.nn.functional.linear(square, square, square[0]).mm(square).sum().backward()
            del square
    return int(accelerator.memory_allocated())


def _is_real_cuda(accelerator: Any) -> bool:
    return accelerator is torch.cuda and not hasattr(torch, "sim")
