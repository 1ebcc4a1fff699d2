"""Reading a device's memory counter once nothing transient is left in it."""

import gc
from typing import Any

import torch


def allocated_everywhere(accelerator: Any) -> int:
    return sum(map(accelerator.memory_allocated, range(accelerator.device_count())))


def settled_memory(accelerator: Any, *, everywhere: bool = False) -> int:
    gc.collect()
    if accelerator is torch.cuda and not hasattr(torch, "sim"):
        accelerator.synchronize()
        torch._C._cuda_clearCublasWorkspaces()  # the first matmul allocates them, for good
    return allocated_everywhere(accelerator) if everywhere else int(accelerator.memory_allocated())
