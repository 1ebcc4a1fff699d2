"""The error for a block that does not fit. It begins as CUDA's does, since programs parse that."""

import collections
import gc
import linecache
from typing import TYPE_CHECKING

import torch

from harness._util import callers, sizes
from harness._util.text import shorten

if TYPE_CHECKING:
    from harness.sim.memory.usage import Block, Usage

_MOST_LINES = 8
_WIDEST_SOURCE = 100


def error(
    usage: "Usage", size: int, capacity: int | None, block_type: type["Block"]
) -> torch.OutOfMemoryError:
    assert usage.limit is not None
    room = f"GPU {usage.index} has"
    if capacity is not None:
        free = sizes.show(max(0, capacity - usage.allocated))
        room += f" a total capacity of {sizes.show(capacity)} of which {free} is free, with"
    room += f" {sizes.show(usage.allocated)} in use"
    if usage.limit != capacity:
        room += f", and set_per_process_memory_fraction allows {sizes.show(usage.limit)}"
    # A search at this rare moment spares every allocation the upkeep of a list. Unlike isinstance,
    # issubclass runs no code of the objects' own.
    live = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), block_type) and each.usage is usage and each.size
    ]
    lines = [
        f"CUDA out of memory. Tried to allocate {sizes.show(size)}. {room}.",
        f"Allocated at {callers.where()}, on simcuda.",
        *_largest(live),
        f"A real GPU also needs room for {sizes.NOT_COUNTED}.",
    ]
    return torch.OutOfMemoryError("\n".join(lines))


def _largest(live: list["Block"]) -> list[str]:
    by_line = collections.defaultdict(list)
    for block in live:
        by_line[callers.line_of(block.made_at)].append(block)
    ranked = sorted(by_line.items(), key=lambda item: -_total(item[1]))
    text = ["The largest live tensors, by the line that made them:"] if live else []
    for line, blocks in ranked[:_MOST_LINES]:
        text.append(f"{sizes.show(_total(blocks)):>13}  {callers.describe(line)}: {_name(blocks)}")
        if source := line and linecache.getline(*line).strip():
            text.append(f"{'':17}{shorten(source, _WIDEST_SOURCE)}")
    if rest := [block for _, blocks in ranked[_MOST_LINES:] for block in blocks]:
        text.append(f"{sizes.show(_total(rest)):>13}  other lines: {_name(rest)}")
    return text


def _total(blocks: list["Block"]) -> int:
    return sum(block.size for block in blocks)


def _name(blocks: list["Block"]) -> str:
    largest = max(blocks, key=lambda block: block.size)
    first = largest.base  # which may have been resized since
    shape = list(first.shape)
    if first.nbytes != largest.nbytes:
        shape = [largest.nbytes // first.element_size()]
    name = f"{str(first.dtype).removeprefix('torch.')}{shape}"
    return name if len(blocks) == 1 else f"{len(blocks)} tensors, the largest {name}"
