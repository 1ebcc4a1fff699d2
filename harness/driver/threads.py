"""Telling from a thread's stack whether it could still make a collective call.

The answer errs one way only: a thread that is not recognised might.
"""

import linecache
import os
from collections.abc import Sequence

from harness.wire.frames import Frame

# Waits that have no timeout, and that only another thread of the same process can end. Each is a
# file, a function, and its line. The first is under Event, Queue, Semaphore, Barrier
# and Future.
_ENDLESS_WAITS = (
    ("threading.py", "wait", "waiter.acquire()"),
    ("threading.py", "join", "self._wait_for_tstate_lock()"),
    ("concurrent/futures/thread.py", "_worker", "work_item = work_queue.get(block=True)"),
)
# Loops that wake up by themselves, but only move a library's own data.
_SERVICES = (
    ("tqdm/_monitor.py", "run"),
    ("multiprocessing/queues.py", "_feed"),
    ("multiprocessing/resource_sharer.py", "_serve"),
    ("torch/utils/data/_utils/pin_memory.py", "_pin_memory_loop"),
)


def is_idle(frames: Sequence[Frame]) -> bool:
    """Whether the thread will make no call unless another thread of its process wakes it."""
    return _waits_for_a_thread(frames) or _only_serves(frames)


def _waits_for_a_thread(frames: Sequence[Frame]) -> bool:
    top = frames[-1]
    if top.function == "_wait_for_tstate_lock" and len(frames) > 1:
        top = frames[-2]  # whose line shows whether the join has a timeout
    return any(
        _is_in(top, file, function) and linecache.getline(top.filename, top.line).strip() == line
        for file, function, line in _ENDLESS_WAITS
    )


def _only_serves(frames: Sequence[Frame]) -> bool:
    if any(frame.function == "pin_memory" for frame in frames):  # which runs the user's code
        return False
    return any(_is_in(frame, *service) for frame in frames for service in _SERVICES)


def _is_in(frame: Frame, file: str, function: str) -> bool:
    return frame.function == function and frame.filename.endswith(os.sep + file)
