"""The errors for what does not fit. They begin as CUDA's and NCCL's do, which programs parse."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from harness._util import callers
from harness._util.sizes import show
from harness.sim.machine import machine

if TYPE_CHECKING:
    from harness.sim.memory.usage import Usage


def from_allocator(usage: "Usage", nbytes: int) -> torch.OutOfMemoryError:
    allocator = usage.allocator
    idle = allocator.reserved - allocator.allocated
    first = [
        f"CUDA out of memory. Tried to allocate {show(allocator.segment_size(nbytes))}.",
        _room(usage),
        f"Of the allocated memory {show(allocator.allocated)} is allocated by PyTorch, and "
        f"{show(idle)} is reserved by PyTorch but unallocated.",
    ]
    if allocator.limit is not None:
        first.append(f"set_per_process_memory_fraction allows {show(allocator.limit)}.")
    if idle >= nbytes and not allocator.settings.expandable_segments:
        first.append("Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True against fragmentation.")
    where = f"Allocated at {callers.where()}, on simcuda."
    return torch.OutOfMemoryError("\n".join([" ".join(first), where, *_details(usage)]))


def for_context(usage: "Usage", nbytes: int) -> torch.AcceleratorError:
    first = f"This process needs about {show(nbytes)} for a context, at {callers.where()}."
    lines = ["CUDA error: out of memory", f"{first} {_room(usage)}", *_others(usage)]
    return torch.AcceleratorError("\n".join(lines))


def for_nccl(usage: "Usage", nbytes: int) -> dist.DistBackendError:
    first = (
        f"NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'. A communicator needs "
        f"about {show(nbytes)} at its first call, at {callers.where()}, and cannot use torch's "
        f"cache. Make that call earlier, or call torch.cuda.empty_cache() before. {_room(usage)}"
    )
    return dist.DistBackendError("\n".join([first, *_details(usage)]))


def _room(usage: "Usage") -> str:
    capacity, holders = machine.model.memory, usage.holders()
    free = max(0, capacity - sum(each.nbytes for each in holders))
    sentences = [
        f"GPU {usage.index} has a total capacity of {show(capacity)} of which {show(free)} is free."
    ]
    for each in holders:
        is_own = each.pid == os.getpid()
        who = "Including non-PyTorch memory, this process" if is_own else f"Process {each.pid}"
        sentences.append(f"{who} has {show(each.nbytes)} memory in use.")
    return " ".join(sentences)


def _details(usage: "Usage") -> Iterator[str]:
    split = usage.breakdown()
    if split.lines:
        yield "The largest live tensors, by the line that made them:"
        yield from split.describe_lines()
    yield "What this process holds there:"
    yield from split.describe_parts()
    yield from _others(usage)
    if machine.model.counts_only_tensors:
        yield "A size under 4 GiB counts tensors alone. A real GPU needs more."


def _others(usage: "Usage") -> Iterator[str]:
    for each in usage.holders():
        if each.pid != os.getpid():
            who = f"Process {each.pid}" if each.rank < 0 else f"Rank {each.rank}"
            yield f"{who} holds {show(each.nbytes)} of this GPU, and came to it at {each.line}."
