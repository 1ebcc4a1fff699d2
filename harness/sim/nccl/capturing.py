"""Collectives in a CUDA graph. They communicate at each replay, and not in the capture."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.sim.memory import storages
from harness.sim.nccl.operations import Operation
from harness.sim.ops.schemas import map_tensors


def step_for(
    calls: Sequence[Operation], device: torch.device, is_batch: bool
) -> Callable[[Any], None]:
    """Return what makes the calls again. They go through the dispatcher, and so get checked."""

    def alias(host: Tensor) -> Tensor:
        return storages.uncounted(host, device)

    group = calls[0].group
    recorded = [
        (getattr(torch.ops.c10d, c.name).default, map_tensors(alias, c.args)) for c in calls
    ]

    def step(_: Any) -> None:
        if is_batch:
            group._start_coalescing(device)
        for op, args in recorded:
            op(*args)
        if is_batch:
            group._end_coalescing(device).wait()

    return step
