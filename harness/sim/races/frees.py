"""Frees that race: the allocator gives a freed block to the next allocation on its stream."""

from harness._util import callers
from harness.sim.machine import machine
from harness.sim.machine.clocks import NOTHING, Launch, Stream, lock
from harness.sim.races import findings, reports
from harness.sim.races.buffers import Access, Buffer


class Frees:
    """A free in the program's own code is judged ``at_once``, since any allocation may follow.

    The program has no say in when torch lets go of a saved tensor or a gradient, and cannot call
    ``record_stream`` there. Such a free is judged by the allocation that does follow.
    """

    def __init__(self) -> None:
        self.early: dict[Stream, list[tuple[Buffer, Access, callers.Site]]] = {}
        """Memory that is back in a stream's pool, and that another stream may still use."""

    def drop(self, buffer: Buffer, *, at_once: bool) -> None:
        """Free a buffer whose last tensor has died, unless a collective still holds it."""
        if any(each.tick > each.stream.finished for each in buffer.holders):
            buffer.is_freed = True
        else:
            self.free(buffer, at_once=at_once)

    def let_go(self, buffer: Buffer, holder: Launch) -> None:
        buffer.holders = tuple(each for each in buffer.holders if each is not holder)
        if buffer.is_freed and not buffer.holders:
            buffer.is_freed = False
            self.free(buffer, at_once=True)

    def free(self, buffer: Buffer, *, at_once: bool) -> None:
        host = machine.host
        with lock:
            if not (uses := buffer.still_in_use(NOTHING if host is None else host.clock)):
                return
            site, pool = callers.user_site(), buffer.made.stream
            if at_once:
                findings.add(reports.freed_early(buffer, uses[0], site))
            else:  # a stream's latest use stands for its earlier ones
                entries = [*self.early.get(pool, ()), *((buffer, use, site) for use in uses)]
                entries.sort(key=lambda entry: entry[1].launch.tick)
                self.early[pool] = [*{each[1].launch.stream: each for each in entries}.values()]

    def reuse(self, launch: Launch) -> None:
        """Judge the early frees of the pool from which ``launch`` allocates."""
        with lock:
            for buffer, use, site in self.early.pop(launch.stream, ()):
                if not use.launch.is_before(launch.seen):
                    findings.add(reports.freed_early(buffer, use, site, launch))
        findings.raise_due()
