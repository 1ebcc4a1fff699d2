"""Which blocks were allocated at the peak, at a cost that does not grow with their number."""

import collections
import linecache
import math
from collections.abc import Iterable

from harness._util import callers
from harness._util.text import shorten
from harness.sim.memory.blocks import Block
from harness.sim.memory.breakdown import ROLES, WORKSPACES, Breakdown, LineUse

_MOST_LINES = 6
_WIDEST_SOURCE = 100


class Peak:
    """The most that was allocated since some moment.

    Its blocks are those made up to then that are still allocated, and those in ``freed``.
    """

    def __init__(self, allocated: int = 0, reserved: int = 0, serial: int = 0) -> None:
        self.allocated, self.reserved = allocated, reserved
        self.serial = serial  # of the block that has reached it
        self.freed: list[Block] = []
        self.outside: dict[str, int] = {}  # the most that each part beside the allocator has taken

    def blocks(self, live: Iterable[Block]) -> list[Block]:
        return [*self.freed, *(block for block in live if block.serial <= self.serial)]


def split(blocks: list[Block], beside: dict[str, int]) -> Breakdown:
    """Group blocks by role and by line. ``beside`` are the parts that are no blocks."""
    parts = dict.fromkeys(ROLES, 0)
    by_site = collections.defaultdict(list)
    for block in blocks:
        parts[block.role] += block.size
        if block.role is not WORKSPACES:
            site = block.made_at
            by_site[site and site[0].co_filename, site].append(block)  # equal code is equal
    by_line: dict[tuple[str, int] | None, list[Block]] = collections.defaultdict(list)
    for (_, site), own in by_site.items():
        by_line[callers.line_of(site)] += own
    ranked = sorted(by_line.items(), key=lambda item: -_total(item[1]))
    lines = [
        LineUse(callers.describe(line), _source(line), _total(own), _name(own))
        for line, own in ranked[:_MOST_LINES]
    ]
    if rest := [block for _, own in ranked[_MOST_LINES:] for block in own]:
        lines.append(LineUse("other lines", "", _total(rest), _name(rest)))
    return Breakdown(parts | beside, lines)


def _source(line: tuple[str, int] | None) -> str:
    return shorten(linecache.getline(*line).strip(), _WIDEST_SOURCE) if line else ""


def _total(blocks: list[Block]) -> int:
    return sum(block.size for block in blocks)


def _name(blocks: list[Block]) -> str:
    largest = max(blocks, key=lambda block: block.size)
    shape, *_, dtype = largest.layout
    if math.prod(shape) * dtype.itemsize != largest.requested:  # it has been resized
        shape = [largest.requested // dtype.itemsize]
    name = f"{str(dtype).removeprefix('torch.')}{list(shape)}"
    return name if len(blocks) == 1 else f"{len(blocks)} tensors, the largest {name}"
