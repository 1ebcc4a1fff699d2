"""Keeping one member away from a barrier until each of the others waits in it or has left it."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from harness._compat.eager import default_store

__tracebackhide__ = True

_LATE_SECONDS = 0.01  # for a wrong barrier that does wait, but not for everyone
_POLL_SECONDS = 0.001
_SPIN_SECONDS = 0.25  # of processor time, which does not grow with the machine's load


def count_arrivals(enter: Callable[[], None], token: str, member: int, size: int, last: int) -> int:
    """Call ``enter``, and return how many members had arrived when it returned.

    All members call it with one new ``token``. A barrier that never blocks always returns before
    the member ``last`` arrives, however the processes are scheduled.
    """
    store = default_store()
    if member == last:
        if others := [f"{token}/{each}" for each in range(size) if each != last]:
            store.wait(others)
        time.sleep(_LATE_SECONDS)
        store.add(token, 1)
        enter()
        return store.add(token, 0)

    invite_last = functools.partial(_second_connection(store).set, f"{token}/{member}", "")
    has_left = threading.Event()
    watcher = threading.Thread(
        target=_once_waiting, args=(threading.get_native_id(), has_left, invite_last), daemon=True
    )
    store.add(token, 1)
    watcher.start()
    try:
        enter()
        has_left.set()
        return store.add(token, 0)
    finally:
        has_left.set()
        watcher.join()
        invite_last()


@functools.lru_cache(1)
def _second_connection(store: Any) -> Any:
    """Connect to the store once more.

    The barrier may wait in the store, which locks its connection.
    """
    return store.clone()


def _once_waiting(thread: int, has_left: threading.Event, action: Callable[[], None]) -> None:
    """Call ``action`` once ``thread`` sleeps or spins, unless it has left by then."""
    start, times_asleep = time.process_time(), 0
    while not has_left.wait(_POLL_SECONDS):
        # Twice in a row, since handing the GIL over puts a thread to sleep for a moment.
        times_asleep = times_asleep + 1 if _is_asleep(thread) else 0
        has_spun = time.process_time() - time.thread_time() - start > _SPIN_SECONDS
        if (times_asleep > 1 or has_spun) and not has_left.is_set():
            action()
            return


def _is_asleep(thread: int) -> bool:
    """Whether the thread sleeps.

    One that only lacks a processor does not. Only Linux shows a thread as a process.
    """
    try:
        return psutil.Process(thread).status() == psutil.STATUS_SLEEPING
    except psutil.Error:
        return True
