"""The caching allocator, which gives a freed block to the next allocation on the same stream."""

from types import FrameType
from typing import Any

from harness._util import callers
from harness.sim.races import reports, tracking
from harness.sim.races.buffers import Buffer
from harness.sim.races.clocks import NOTHING, Op, lock
from harness.sim.races.regions import bytes_up_to


def drop(buffer: Buffer, frame: FrameType | None) -> None:
    """Its last tensor has died, while ``frame`` was running.

    A free in the program's own code is judged at once, since any allocation may follow. The
    program has no say in when torch lets go of a saved tensor or a gradient, and cannot call
    ``record_stream`` there. Such a free is judged by the allocation that does follow.
    """
    if not tracking.is_on:
        return
    if any(op.tick > op.timeline.finished for op in buffer.holders):
        buffer.is_freed = True
        return
    is_programs = frame is not None and not callers.is_machinery(frame.f_code.co_filename)
    _free(buffer, at_once=is_programs and not buffer.is_autograds)


def let_go(buffer: Buffer, holder: Op) -> None:
    """A collective keeps its tensors until it is waited for."""
    buffer.holders = tuple(op for op in buffer.holders if op is not holder)
    if buffer.is_freed and not buffer.holders:
        buffer.is_freed = False
        _free(buffer, at_once=True)


def reallocate(owner: Any, index: int, kept: int) -> None:
    """A resized storage gets a new block, into which ``kept`` bytes are copied."""
    __tracebackhide__ = True
    old = owner.buffer
    copied = [(owner, bytes_up_to(kept), False)] if kept else []
    op = tracking.launch("resize_", index, copied, ticks=len(copied)) if tracking.is_on else None
    owner.buffer = None if op is None else allocate(op, bool(kept), owner.nbytes)
    if op is not None:
        if old is not None and old.only is None:
            _free(old, at_once=True)
        tracking.raise_due()


def allocate(op: Op, is_written: bool, nbytes: int) -> Buffer:
    __tracebackhide__ = True
    if op.timeline.freed_early and nbytes:
        reuse(op)
    return Buffer(op, is_written)


def reuse(op: Op) -> None:
    """``op`` allocates from a pool that has got blocks back which were still in use."""
    __tracebackhide__ = True
    with lock:
        early, op.timeline.freed_early = op.timeline.freed_early, []
        for buffer, use, site in early:
            if not use.op.is_before(op.seen):
                tracking.report(reports.freed_early(buffer, use, site, op))
    tracking.raise_due()


def _free(buffer: Buffer, *, at_once: bool) -> None:
    host = tracking.here.thread.host
    with lock:
        if not (uses := buffer.still_in_use(NOTHING if host is None else host.clock)):
            return
        site, pool = callers.user_site(), buffer.made.timeline
        if at_once:
            tracking.report(reports.freed_early(buffer, uses[0], site))
        else:  # a stream's latest use stands for its earlier ones
            entries = [*pool.freed_early, *((buffer, use, site) for use in uses)]
            entries.sort(key=lambda entry: entry[1].op.tick)
            pool.freed_early = list({entry[1].op.timeline: entry for entry in entries}.values())
