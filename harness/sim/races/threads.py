"""What one thread has waited for, another knows once it has heard from that thread.

``Condition`` is behind Python's queues, events, semaphores, barriers and futures.
"""

import queue
import threading
from typing import Any

from harness._util.patching import wrap
from harness.sim.races import tracking
from harness.sim.races.clocks import NOTHING, join, lock

_CLOCK = "_harness_clock"


def tell(channel: object) -> None:
    if (host := tracking.current_host()) is not None and host.clock:
        with lock:
            vars(channel)[_CLOCK] = join(vars(channel).get(_CLOCK, NOTHING), host.clock)


def hear(channel: object) -> None:
    if (clock := vars(channel).get(_CLOCK)) and (host := tracking.current_host()) is not None:
        host.wait(clock)


class SimpleQueue(queue.SimpleQueue[Any]):
    """Through which a ``ThreadPoolExecutor`` hands out its work."""

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        tell(self)
        super().put(item)

    def put_nowait(self, item: Any) -> None:
        self.put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        item = super().get(block, timeout)
        hear(self)
        return item

    def get_nowait(self) -> Any:
        return self.get(False)


def _tell_first(original: Any, channel: object, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    tell(channel)
    return original(channel, *args, **kwargs)


def _hear_after(original: Any, channel: object, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    result = original(channel, *args, **kwargs)
    hear(channel)
    return result


def install() -> None:
    for name in ("__exit__", "notify", "wait"):
        wrap(threading.Condition, name)(_tell_first)
    for name in ("__enter__", "wait"):
        wrap(threading.Condition, name)(_hear_after)
    wrap(threading.Thread, "start")(_tell_first)
    vars(queue)["SimpleQueue"] = SimpleQueue

    @wrap(threading.Thread, "_bootstrap_inner")
    def run(original: Any, thread: threading.Thread) -> None:
        host = vars(thread)["_harness_host"] = tracking.adopt_thread()
        host.wait(vars(thread).get(_CLOCK, NOTHING))
        original(thread)

    @wrap(threading.Thread, "join")
    def join_thread(original: Any, thread: threading.Thread, timeout: float | None = None) -> None:
        __tracebackhide__ = True
        original(thread, timeout)
        theirs, ours = vars(thread).get("_harness_host"), tracking.current_host()
        if theirs is not None and ours is not None and not thread.is_alive():
            ours.wait(theirs.clock)

    @wrap(threading.Event, "is_set")
    def is_set(original: Any, event: Any) -> Any:
        if result := original(event):
            hear(event._cond)
        return result
