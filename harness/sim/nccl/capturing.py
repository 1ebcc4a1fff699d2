"""Collectives in a CUDA graph. They communicate at each replay, and not in the capture."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness._compat.eager import premul_sum
from harness.sim.memory import storages
from harness.sim.nccl import reductions
from harness.sim.nccl.operations import Operation
from harness.sim.ops.schemas import map_tensors


def _premul_sum(call: Operation, is_batch: bool) -> object:
    if call.factor is None:
        return None
    factor: Any = call.factor if is_batch else reductions.factor_of(call)  # a tensor may change
    return premul_sum(factor)


def _call(name: str, given: list[Any], *args: object) -> None:
    """Before torch can unbox a ``PREMUL_SUM``, its factor is looked for in a caller's ``args``."""
    getattr(torch.ops.c10d, name).default(*given)


def step_for(
    calls: Sequence[Operation], device: torch.device, is_batch: bool
) -> Callable[[Any], None]:
    """Return what makes the calls again. They go through the dispatcher, and so get checked."""

    def alias(host: Tensor) -> Tensor:
        return storages.uncounted(host, device)

    group = calls[0].group
    recorded = [(c.name, map_tensors(alias, c.args), _premul_sum(c, is_batch)) for c in calls]

    def step(_: Any) -> None:
        if is_batch:
            group._start_coalescing(device)
        for each in recorded:
            _call(*each)
        if is_batch:
            group._end_coalescing(device).wait()

    return step
