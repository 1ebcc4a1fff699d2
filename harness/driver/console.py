"""The driver's terminal, lent to one rank's debugger at a time."""

import bdb
import time
from collections.abc import Callable

from harness.protocol import Prompt

# A rank that is stepping keeps the terminal, unless it has to wait for a peer this long.
_TURN_SECONDS = 0.5


def read_command(rank: int, asked: Prompt) -> str:
    """Show what the debugger has printed, which ends in its prompt, and read a line."""
    output, newline, prompt = asked.text.rpartition("\n")
    print(output, end=newline, flush=True)
    line = None
    while line is None:
        try:
            line = input(prompt)
        except EOFError:
            raise bdb.BdbQuit from None
        except KeyboardInterrupt:  # as in pdb itself, it only drops the line
            print("\n--KeyboardInterrupt--", flush=True)
    if line.strip().removesuffix("()") in ("q", "quit", "exit"):
        raise bdb.BdbQuit
    return line


class DebuggerQueue:
    """One supervisor's queue of the ranks whose debuggers wait for a line."""

    def __init__(self) -> None:
        self.waiting: dict[int, Prompt] = {}
        self._owner: int | None = None
        self._served_at = 0.0

    def serve(
        self, read: Callable[[int, Prompt], object], is_busy: Callable[[int], bool]
    ) -> tuple[int, object] | None:
        """Read one line for a waiting rank, if it is some rank's turn. This blocks."""
        if self._owner not in self.waiting:
            if self._owner is not None and is_busy(self._owner):
                return None
            if time.monotonic() < self._served_at + _TURN_SECONDS:
                return None
            self._owner = min(self.waiting)
        assert self._owner is not None
        line = read(self._owner, self.waiting[self._owner])
        del self.waiting[self._owner]
        self._served_at = time.monotonic()
        return self._owner, line
