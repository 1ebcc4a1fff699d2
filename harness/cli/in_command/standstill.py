"""Telling that the command stands still: nothing in it computes, reads or writes, but to poll.

A thread that waits for a core counts as computing, so a busy machine makes no standstill.
"""

import contextlib
import os
import time
from pathlib import Path

import psutil

from harness.driver import procfs

_SECONDS_BETWEEN_LOOKS = 0.2
_LOOKS = 10  # which are judged together
_BUSY_LOOKS = 3  # of those. A loop that sleeps between its polls is seldom caught running.
_POLLING_BYTES = 4096  # a second, as of a log line or a store's heartbeat
_AT_WORK = (b"R", b"D")
_GLOO_POLLER = b"tcp_loop"  # wakes every 10 ms. Its real work shows in the bytes that it writes.


class Standstill:
    """A clock that starts again whenever a process under the command does something."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.seconds = 0.0
        self._looked_at = time.monotonic()
        self.skip()

    def skip(self) -> None:
        """Leave out the latest looks, since we have made the processes work ourselves."""
        self._looks: list[bool] = []
        self._moved: dict[int, int] = {}

    def look(self) -> None:
        """Call it often. Only ``_LOOKS`` looks together add to ``seconds``."""
        if (now := time.monotonic()) < self._looked_at + _SECONDS_BETWEEN_LOOKS:
            return
        family, self._looked_at = psutil.Process().children(recursive=True), now
        self._looks.append(any(_is_at_work(each.pid) for each in family))
        if len(self._looks) == 1:
            self._moved = {each.pid: _bytes_moved(each) for each in family}
        elif len(self._looks) == _LOOKS:
            span = _LOOKS * _SECONDS_BETWEEN_LOOKS  # and not the time for which we were suspended
            moved = (_bytes_moved(each) - self._moved.get(each.pid, 0) for each in family)
            is_busy = (
                sum(self._looks) >= _BUSY_LOOKS or max(moved, default=0) > span * _POLLING_BYTES
            )
            self.seconds = 0.0 if is_busy else self.seconds + span
            self.skip()


def _is_at_work(pid: int) -> bool:
    """A process that a debugger has stopped counts too, as does one that we cannot see into."""
    try:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return psutil.pid_exists(pid)
    for thread in threads:
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            state = procfs.stat_fields(os.fspath(thread))[0]
            if state in _AT_WORK and _GLOO_POLLER not in (thread / "comm").read_bytes():
                return True
            if state == b"t":
                return True
    return False


def _bytes_moved(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error, AttributeError):  # only Linux counts them
        counters = process.io_counters()
        return int(counters.read_chars + counters.write_chars)
    return 0
