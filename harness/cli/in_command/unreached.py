"""Finding the processes that have torch but never ran our start-up file, and so have no GPUs.

They cannot tell us, and their program may quietly fall back to the CPU. So the start-up file maps
itself into memory before torch is loaded, and on Linux we look at what each process has mapped.
"""

import contextlib
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

from harness.cli.in_command.environment import STARTUP

SECONDS_BETWEEN_LOOKS = 0.3  # torch takes longer to import
_TORCH = b"/libtorch_python."
_MARK = os.fsencode(Path(*STARTUP.parts[-2:], "sitecustomize.py"))
_LAST = b"[stack]"


def is_unreached(mapped: bytes) -> bool:
    """Whether a process's memory map shows torch and lacks our mark.

    The map must be complete: it comes in pieces, and a process's exit may cut the mark off.
    """
    return _TORCH in mapped and _MARK not in mapped and _LAST in mapped


class UnreachedProcesses:
    """Looks for such processes, during one run of harness-sim."""

    def __init__(self) -> None:
        self._found: set[int] = set()
        self._next_look = 0.0

    def look(self, reached: Collection[int]) -> Iterator[list[str]]:
        """Yield the command line of each such process that is new."""
        if time.monotonic() < self._next_look:
            return
        for process in psutil.Process().children(recursive=True):
            if process.pid not in reached and process.pid not in self._found:
                with contextlib.suppress(OSError, psutil.Error):
                    mapped = Path(f"/proc/{process.pid}/maps").read_bytes()
                    if is_unreached(mapped):
                        self._found.add(process.pid)
                        yield process.cmdline()
        self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
