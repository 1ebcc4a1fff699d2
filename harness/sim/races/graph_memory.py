"""The memory that a CUDA graph uses. It knows only addresses, so a GPU checks none of this."""

import bisect
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

from harness._util import callers, regions
from harness.sim.machine import machine
from harness.sim.machine.captures import Capture, captures
from harness.sim.machine.clocks import Launch
from harness.sim.machine.observers import Touch
from harness.sim.memory.storages import Backing
from harness.sim.races import findings
from harness.sim.races.reports import Report

_RULE = "early-free"
_REFILLS = ("CUDAGraph.replay", "copy_", "fill_", "zero_")  # which do not read what they write
_in_pools = weakref.WeakSet[Backing]()  # all that were allocated in a capture


class _Cell:
    """One storage, as it was when the capture first used it."""

    def __init__(self, block: Any, launch: Launch) -> None:
        self.block, self.used_by = weakref.ref(block), launch
        self.host = getattr(block, "host", None)  # None for pinned memory
        self.regions: dict[tuple[regions.View, bool], None] = {}
        if self.host is not None:
            self.host.is_captured = True
            self.made_at, self.address = block.made_at, self.host.data_ptr()
            self.usage = block.usage  # None if the memory is not the allocator's

    def is_reserved(self) -> bool:
        """Whether its memory is safe though it is freed, as it is in the pool of a living graph."""
        if self.host is None or self.usage is None:
            return True
        pool = self.usage.allocator.private_pools.get(getattr(self.host, "pool_id", None))
        return pool is not None and pool.users > 0

    def current(self) -> Any:
        """Return the block, unless its memory has been freed or moved."""
        block = self.block()
        if block is None or self.host is None:
            return block
        is_in_place = block.host is self.host and self.host.data_ptr() == self.address
        return block if is_in_place else None


class GraphMemory:
    """An observer during one capture. Afterwards it judges each replay."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._cells: dict[int, _Cell] = {}
        self._own = weakref.WeakSet[Backing]()
        self._spans: set[tuple[int, int]] = set()  # in the pool, by the allocator's addresses

    def launched(self, launch: Launch, touches: Sequence[Touch]) -> None:
        if captures.get(launch.stream) is self._capture:
            for block, region, is_write in touches:
                self._note(block, launch, regions.view_of(region), is_write)

    def allocated(self, block: Backing, launch: Launch | None, is_written: bool) -> None:
        if launch is None or captures.get(launch.stream) is not self._capture or not block.block:
            return
        vars(block.host)["pool_id"] = self._capture.pool_id
        self._cells.pop(id(block.host), None)  # it had no memory until now
        self._note(block, launch, regions.bytes_up_to(block.nbytes), True)
        self._own.add(block)
        _in_pools.add(block)
        self._spans.add((block.block.address, block.block.address + block.block.size))

    def _note(self, block: Any, launch: Launch, view: regions.View, is_write: bool) -> None:
        if (cell := self._cells.get(key := id(getattr(block, "host", block)))) is None:
            cell = self._cells[key] = _Cell(block, launch)
        cell.regions[view, is_write] = None

    def begin_replay(self) -> list[Touch]:
        """Report memory that has gone, and return what a replay touches of the rest."""
        touches: list[Touch] = []
        for key, cell in tuple(self._cells.items()):
            if (block := cell.current()) is not None:
                touches += [(block, *each) for each in cell.regions]
            elif getattr(cell.host, "pool_id", None) == self._capture.pool_id:
                del self._cells[key]  # a temporary
            elif findings.is_on and not cell.is_reserved():
                findings.add(_freed_input(cell))
        if findings.is_on:
            self._overwrite_neighbours()
        return touches

    def _overwrite_neighbours(self) -> None:
        """Find the other graphs' tensors that lie where this graph keeps its temporaries."""
        others = [
            each
            for each in tuple(_in_pools)
            if each.block
            and each.block.segment.pool.id == self._capture.pool_id
            and each not in self._own
        ]
        spans = sorted(self._spans) if others else []
        ends = list(itertools.accumulate((end for _, end in spans), max))
        for other in others:
            assert other.block is not None
            below = bisect.bisect_left(spans, (other.block.address + other.block.size,))
            if below and ends[below - 1] > other.block.address:
                overwritten.add(
                    other,
                    f"a graph that shares its pool has overwritten it, in the replay at "
                    f"{callers.where()}. Replay graphs that share a pool in the order of their "
                    "capture, and use or clone a result before the next round",
                )


def _freed_input(cell: _Cell) -> Report:
    made, used = (callers.describe(callers.line_of(s)) for s in (cell.made_at, cell.used_by.site))
    return Report(
        _RULE,
        f"a CUDA graph is replayed at {callers.where()}, but a tensor that it uses has been freed "
        f"since its capture. On a GPU it would use whatever lies there now.\n"
        f"  {cell.used_by.name} uses it at {used}\n  it was made at {made}\n"
        "Keep the tensor alive, and put new data into it with copy_: assigning another tensor to "
        f"its name frees it. To allow it, pass allow_hazards=[{_RULE!r}].",
    )


class _Overwritten:
    """Graphs' results whose memory a later run has reused. It observes only while there are any."""

    def __init__(self) -> None:
        self._why = weakref.WeakKeyDictionary[Backing, tuple[str, str]]()

    def add(self, block: Backing, why: str, words: str = "") -> None:
        """``words`` are torch's, if it has some for this."""
        self._why[block] = why, words
        machine.observers.add(self)

    def launched(self, launch: Launch, touches: Sequence[Touch]) -> None:
        if not self._why:
            machine.observers.remove(self)
        for block in {block for block, _, _ in touches if block in self._why}:
            why, words = self._why[block]
            own = [
                (regions.view_of(region), is_write) for b, region, is_write in touches if b is block
            ]
            if not words and launch.name in _REFILLS and any(is_write for _, is_write in own):
                if any(is_write and _fills(view, block) for view, is_write in own):
                    del self._why[block]
                continue
            del self._why[block]
            made = callers.describe(callers.line_of(block.made_at))
            text = (
                f"{words}{launch.name} at {callers.where()} uses a CUDA graph's result, made at "
                f"{made}, but {why}. To allow it, pass allow_hazards=[{_RULE!r}]."
            )
            findings.add(Report(_RULE, text))


def _fills(view: regions.View, block: Backing) -> bool:
    return bool(math.prod(view[0]) * view[3].itemsize >= block.nbytes)


overwritten = _Overwritten()
