"""Memory snapshots and their history, in the form that torch's ``_memory_viz`` reads."""

import collections
import dataclasses
import functools
import itertools
import sys
import time
import traceback
from collections.abc import Collection, Iterator
from typing import Any

from harness._util import PACKAGE_ROOT
from harness.sim.machine import limits, machine
from harness.sim.machine.clocks import Stream
from harness.sim.memory import usage
from harness.sim.memory.blocks import ALLOCATED, FREE, UNMAPPED, Block, Pool, PoolId, Segment

_Frames = list[tuple[str, str, int]]
_CONTEXTS = (None, "state", "alloc", "all")  # each records the stacks of those before it too


@dataclasses.dataclass
class _History:
    """What ``_record_memory_history`` has asked for, and has got."""

    is_on: bool = False
    metadata: str = ""
    traces: dict[int, collections.deque[dict[str, Any]]] = dataclasses.field(default_factory=dict)


history = _History()


def record_history(
    enabled: str | None,
    context: str | None,
    stacks: str,
    max_entries: int,
    clears: bool = False,
    compile_context: bool = False,
    annotations: bool = False,
    skipped: Collection[str] = (),
    of_pinned_memory: bool = False,
    of_devices: bool = True,
) -> None:
    if of_pinned_memory:
        raise limits.refusal("record_pinned_host_memory", "history of it", "Leave that out")
    enabled = enabled if of_devices else None
    for name, value, choices in (
        ("enabled", enabled, (None, "state", "all")),
        ("context", context, _CONTEXTS),
        ("stacks", stacks, ("python", "all")),
    ):
        if value not in choices:
            raise RuntimeError(f"expected {name} to be one of {choices}, not {value!r}")
    history.is_on, level = enabled is not None, _CONTEXTS.index(context)
    for index in range(machine.driver.start()):
        kept = history.traces.get(index, ()) if history.is_on and not clears else ()
        entries = max(1, max_entries) if enabled == "all" else 1
        trace = history.traces[index] = collections.deque(kept, entries)
        record = functools.partial(_record, trace, level, skipped) if history.is_on else None
        usage.by_device[index].allocator.record = record
        usage.by_device[index].frames = _stack if history.is_on and level else None


def _record(
    trace: collections.deque[dict[str, Any]],
    level: int,
    skipped: Collection[str],
    action: str,
    address: int,
    size: int,
    pool: Pool,
) -> None:
    if action not in skipped:
        has_stack = level >= _CONTEXTS.index("all" if action.startswith("free") else "alloc")
        trace.append(
            {
                "action": action,
                "device_free" if action == "oom" else "addr": address,
                "size": size,
                "stream": _handle(pool.stream),
                "time_us": time.time_ns() // 1000,
                "compile_context": "N/A",
                "user_metadata": history.metadata,
                "pool_id": pool.id,
                "frames": _stack() if has_stack else [],
            }
        )


def _stack() -> _Frames:
    return [
        (frame.f_code.co_name, frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(PACKAGE_ROOT)
    ]


def _described(frames: _Frames | None) -> list[dict[str, Any]]:
    return [{"name": name, "filename": file, "line": line} for name, file, line in frames or ()]


def _handle(stream: Any) -> int:
    assert isinstance(stream, Stream)
    return stream.handle


def take(pool_id: PoolId | None = None, has_traces: bool = True) -> dict[str, Any]:
    """Describe the segments of all devices, or those of one private pool."""
    segments: list[dict[str, Any]] = []
    traces = []
    for index in range(machine.driver.start()):
        with usage.by_device[index].locked() as allocator:
            chosen = [each for each in allocator.segments if pool_id in (None, each.pool.id)]
            for segment in sorted(chosen, key=lambda each: each.address):
                segments += _mapped_ranges(index, segment)
            entries = history.traces.get(index, ()) if has_traces else ()
            traces.append([each | {"frames": _described(each["frames"])} for each in entries])
    settings = usage.current_settings()
    divisions = settings.divisions or (0,) * 16
    return {
        "segments": segments,
        "device_traces": traces,
        "allocator_settings": {
            "PYTORCH_CUDA_ALLOC_CONF": settings.text,
            "max_split_size": settings.max_split_size_shown,
            "garbage_collection_threshold": settings.garbage_collection_threshold,
            "expandable_segments": settings.expandable_segments,
            "roundup_power2_divisions": {str(2**at): each for at, each in enumerate(divisions)},
        },
        "external_annotations": [],
    }


def _mapped_ranges(index: int, segment: Segment) -> Iterator[dict[str, Any]]:
    """An expandable segment shows as one segment for each run of mapped blocks."""
    for is_unmapped, run in itertools.groupby(segment.blocks(), lambda b: b.state is UNMAPPED):
        if not is_unmapped:
            blocks = list(run)
            active = [block for block in blocks if block.state is not FREE]
            yield {
                "device": index,
                "address": blocks[0].address,
                "total_size": sum(block.size for block in blocks),
                "allocated_size": sum(each.size for each in active if each.state is ALLOCATED),
                "active_size": sum(block.size for block in active),
                "requested_size": sum(block.requested for block in active),
                "stream": _handle(segment.pool.stream),
                "segment_type": "small" if segment.pool.is_small else "large",
                "segment_pool_id": segment.pool.id,
                "is_expandable": segment.is_expandable,
                "frames": [],
                "blocks": [*map(_describe_block, blocks)],
            }


def _describe_block(block: Block) -> dict[str, Any]:
    is_free = block.state is FREE
    return {
        "address": block.address,
        "size": block.size,
        "requested_size": 0 if is_free else block.requested,
        "state": block.state,
        "frames": [] if is_free else _described(block.frames),
    }


def reset() -> None:
    history.is_on, history.metadata, history.traces = False, "", {}
