"""Counting the memory that this process holds on each simulated device."""

import collections
import dataclasses
import threading

import torch

from harness._util import callers
from harness.sim import machine


@dataclasses.dataclass(slots=True)
class Usage:
    """What this process has on one device, in bytes and in blocks. A block is one storage."""

    allocated: int = 0
    peak: int = 0
    ever_allocated: int = 0
    ever_freed: int = 0
    blocks: int = 0
    peak_blocks: int = 0
    allocations: int = 0
    frees: int = 0
    limit: int | None = None
    refusals: int = 0

    def admit(self, nbytes: int) -> None:
        if self.limit is not None and self.allocated + nbytes > self.limit:
            self.refusals += 1
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {nbytes} bytes on {machine.NAME}, where "
                f"{self.allocated} are in use and set_per_process_memory_fraction allows "
                f"{self.limit}. Allocated at {machine.where()}."
            )


by_device: dict[int, Usage] = collections.defaultdict(Usage)
_counting = threading.RLock()  # tensors are also freed by gloo's threads, and by the collector


class Block:
    """One storage's share of a device's memory. Its owner calls ``count`` when its size changes."""

    __slots__ = ("made_at", "nbytes", "usage")

    def __init__(self, usage: Usage, nbytes: int, made_at: callers.Site) -> None:
        self.usage = usage
        self.made_at = made_at
        self.nbytes = 0
        if usage.limit is not None:
            usage.admit(nbytes)
        self.count(nbytes)

    def count(self, nbytes: int) -> None:
        usage = self.usage
        with _counting:
            before, self.nbytes = self.nbytes, nbytes
            if before:
                usage.allocated -= before
                usage.ever_freed += before
                usage.blocks -= 1
                usage.frees += 1
            if nbytes:
                usage.allocated += nbytes
                usage.ever_allocated += nbytes
                usage.blocks += 1
                usage.allocations += 1
                if usage.allocated > usage.peak:
                    usage.peak = usage.allocated
                if usage.blocks > usage.peak_blocks:
                    usage.peak_blocks = usage.blocks
