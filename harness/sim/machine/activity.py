"""Which processes are inside a simulated kernel. A GPU would take far less time over one.

So that time must not make a rank count as late. The flags lie in memory that the processes share.
"""

import contextlib
import os
from collections.abc import Iterator

import psutil


class Activity:
    """For each seat, the id of the process that is busy there, or 0. A process's id picks it."""

    def __init__(self) -> None:
        self._kept: list[memoryview] = []  # closing a mapping would drop the locks on its file
        self.join(memoryview(bytearray(8)))
        os.register_at_fork(after_in_child=self._take_seat)

    def join(self, memory: memoryview) -> None:
        self._kept.append(memory)
        self._flags = memory.cast("q")
        self._take_seat()

    def _take_seat(self) -> None:
        self.pid = os.getpid()
        self.flag = self._flags[self.pid % len(self._flags) :][:1]
        """This process's. A kernel sets it to ``pid``, and clears it."""

    def computing(self) -> contextlib.AbstractContextManager[None]:
        return self._showing(self.pid)

    def pausing(self) -> contextlib.AbstractContextManager[None]:
        """For a wait inside a kernel."""
        return self._showing(0)

    @contextlib.contextmanager
    def _showing(self, value: int) -> Iterator[None]:
        before, self.flag[0] = self.flag[0], value
        try:
            yield
        finally:
            self.flag[0] = before

    def is_busy_elsewhere(self) -> bool:
        return any(map(_is_alive, set(self._flags) - {0, self.pid}))


def _is_alive(pid: int) -> bool:
    """A process that is killed in a kernel leaves its flag set."""
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


activity = Activity()
