"""Frees that race: the allocator may give a freed block to any later allocation on its stream.

A free alone harms nothing. It races once new memory from that pool is written, unless the writer
has waited for the old tensor's last uses by then.
"""

from harness._util import callers
from harness.sim.machine import machine
from harness.sim.machine.clocks import NOTHING, Launch, Stream, lock
from harness.sim.races import findings, reports
from harness.sim.races.buffers import Access, Buffer


class Frees:
    """Memory that is back in a stream's pool, and that another stream may still use."""

    def __init__(self) -> None:
        self.early: dict[Stream, list[tuple[Buffer, Access, callers.Site]]] = {}

    def drop(self, buffer: Buffer) -> None:
        """Free a buffer whose last tensor has died, unless a collective still holds it."""
        buffer.is_freed = any(each.tick > each.stream.finished for each in buffer.holders)
        if not buffer.is_freed:
            self.free(buffer)

    def let_go(self, buffer: Buffer, holder: Launch) -> None:
        buffer.holders = tuple(each for each in buffer.holders if each is not holder)
        if buffer.is_freed and not buffer.holders:
            self.drop(buffer)

    def free(self, buffer: Buffer) -> None:
        host, pool, buffer.may_reuse = machine.host, buffer.made.stream, ()
        with lock:
            if uses := buffer.still_in_use(NOTHING if host is None else host.clock):
                site = callers.user_site()
                frees = [*self.early.get(pool, ()), *((buffer, use, site) for use in uses)]
                frees.sort(key=lambda each: each[1].launch.tick)
                # A stream's latest use stands for its earlier ones.
                self.early[pool] = [*{each[1].launch.stream: each for each in frees}.values()]

    def allocate(self, buffer: Buffer) -> None:
        """Suppose that a new buffer has got the memory of its pool's early frees."""
        launch = buffer.made
        with lock:
            frees = self.early.pop(launch.stream, ())
            buffer.may_reuse = [each for each in frees if _may_overlap(each[1].launch, launch)]
            if buffer.is_written:
                judge_write(buffer, launch)
                buffer.may_reuse = ()
            elif buffer.may_reuse:
                self.early[launch.stream] = buffer.may_reuse
                buffer.only = None  # so that each write to it is looked at
        findings.raise_due()


def judge_write(buffer: Buffer, launch: Launch) -> None:
    """Report a write to new memory that may still be in use under its last tensor."""
    for old, use, site in buffer.may_reuse:
        if _may_overlap(use.launch, launch):
            findings.add(reports.freed_early(old, use, site, launch))
            buffer.may_reuse = ()


def _may_overlap(earlier: Launch, later: Launch) -> bool:
    return earlier.stream is not later.stream and not earlier.is_before(later.seen)
