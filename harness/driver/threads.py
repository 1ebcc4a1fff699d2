"""Telling from a thread's stack whether it could still make a collective call.

The answer errs one way only: a thread that is not recognised might.
"""

import concurrent.futures.thread
import linecache
import multiprocessing.queues
import os
import threading
from collections.abc import Callable, Sequence

from harness._util import PACKAGE_ROOT
from harness.wire.frames import Frame

# Waits that have no timeout, and that only another thread of the same process can end. Each is a
# function and its line. The first is under Event, Queue, Semaphore, Barrier and Future.
_ENDLESS_WAITS: tuple[tuple[Callable[..., object], str], ...] = (
    (threading.Condition.wait, "waiter.acquire()"),
    (threading.Thread.join, "self._wait_for_tstate_lock()"),
    (vars(concurrent.futures.thread)["_worker"], "work_item = work_queue.get(block=True)"),
)
# The files of loops that wake up by themselves, but only move a library's own data.
_SERVICES = (
    "tqdm/_monitor.py",
    "multiprocessing/resource_sharer.py",
    "torch/utils/data/_utils/pin_memory.py",
    "torch/testing/_internal/common_distributed.py",  # MultiProcessTestCase's event listener
    "tensorboard/summary/writer/event_file_writer.py",
)
# simcuda and watch_devices stand between a thread and its target, and around its waits.
_WRAPPERS = tuple(
    os.path.join(PACKAGE_ROOT, name)
    for name in ("_util/patching.py", "sim/races/threads.py", "_compat/threads.py")
)
# simcuda's threads that finish calls which the program has already made.
_TRANSFERS = tuple(
    os.path.join(PACKAGE_ROOT, "sim", name) for name in ("machine/pending.py", "nccl/watchdog.py")
)
_TORCH_FUTURES = "torch/futures/__init__.py"
_QUEUE_FEEDER = vars(multiprocessing.queues.Queue)["_feed"].__func__


def is_idle(frames: Sequence[Frame]) -> bool:
    """Whether the thread will make no call unless another thread of its process wakes it."""
    frames = [each for each in frames if each.filename not in _WRAPPERS] or frames
    return _waits_for_a_thread(frames) or _only_serves(frames) or only_transfers(frames)


def _waits_for_a_thread(frames: Sequence[Frame]) -> bool:
    # A join stands one frame deeper, and only its own line shows whether it has a timeout.
    is_below_join = len(frames) > 1 and _is_in(frames[-2], threading.Thread.join)
    top = frames[-2] if is_below_join else frames[-1]
    source = linecache.getline(top.filename, top.line).strip()
    return any(_is_in(top, function) and source == line for function, line in _ENDLESS_WAITS)


def _only_serves(frames: Sequence[Frame]) -> bool:
    """Whether the thread runs a library's service loop, and is not inside the user's code.

    Such a loop can enter the user's code, as through a batch's pin_memory.
    """
    target = next((each for each in frames if each.filename != threading.__file__), None)
    if target is None or not (target.filename.endswith(_SERVICES) or _is_in(target, _QUEUE_FEEDER)):
        return False
    standard_library = os.path.dirname(threading.__file__)
    return all(
        each.filename == target.filename
        or (each.filename.startswith(standard_library) and "-packages" not in each.filename)
        for each in frames
    )


def only_transfers(frames: Sequence[Frame]) -> bool:
    """Whether the thread waits for gloo, and is not inside a callback of the user's."""
    own = [f.filename for f in frames if f.filename not in (threading.__file__, *_WRAPPERS)]
    inner = (name.startswith(PACKAGE_ROOT) or name.endswith(_TORCH_FUTURES) for name in own)
    return bool(own) and own[0] in _TRANSFERS and all(inner)


def _is_in(frame: Frame, function: Callable[..., object]) -> bool:
    code = function.__code__
    return (frame.filename, frame.function) == (code.co_filename, code.co_name)
