"""Which threads are inside a simulated kernel. A GPU would take far less time over one.

So that time must not make a rank count as late. The flags lie in memory that the processes share.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

import psutil


class _Seat(threading.local):
    def __init__(self, flags: memoryview) -> None:
        self.flag = flags[threading.get_native_id() % len(flags) :][:1]


class Activity:
    """For each seat, 0 or the id of the process whose thread is busy. The thread's id picks it.

    The id is negative for a queued kernel, which holds back the calls of its own process too.
    """

    def __init__(self) -> None:
        self._kept: list[memoryview] = []  # closing a mapping would drop the locks on its file
        self.join(memoryview(bytearray(2**10)))
        os.register_at_fork(after_in_child=self._take_seats)

    def join(self, memory: memoryview) -> None:
        self._kept.append(memory)
        self._flags = memory.cast("q")
        self._take_seats()

    def _take_seats(self) -> None:
        self.pid, self.here = os.getpid(), _Seat(self._flags)

    def computing(self, *, is_queued: bool = False) -> contextlib.AbstractContextManager[None]:
        return self._showing(-self.pid if is_queued else self.pid)

    def pausing(self) -> contextlib.AbstractContextManager[None]:
        """For a wait inside a kernel."""
        return self._showing(0)

    @contextlib.contextmanager
    def _showing(self, value: int) -> Iterator[None]:
        flag = self.here.flag
        before, flag[0] = flag[0], value
        try:
            yield
        finally:
            flag[0] = before if abs(before) == self.pid else 0  # two threads may share a seat

    def is_busy_elsewhere(self) -> bool:
        return any(_is_alive(abs(pid)) for pid in set(self._flags) - {0, self.pid})


def _is_alive(pid: int) -> bool:
    """A process that is killed in a kernel leaves its flag set."""
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


activity = Activity()
