"""What one thread has waited for, another knows once the first has handed something over to it.

Only a hand-over that the receiver waits for counts. The locks inside Python's queues, pools and
futures would pass on more, by the luck of the timing, and so hide races.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import queue
import sys
import threading
import warnings
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

from harness._util import callers
from harness._util.patching import wrap
from harness.errors import CollectiveWarning
from harness.sim.machine import machine
from harness.sim.machine.clocks import NOTHING, Clock, Host, Stream, join, lock

_NEWS, _ITEMS = "_harness_news", "_harness_items"
_numbers = itertools.count(1)


class News(NamedTuple):
    """What a thread knew when it handed something over."""

    clock: Clock = NOTHING
    issues: dict[Stream, int] = {}  # noqa: RUF012 (it is never changed in place)

    def __or__(self, other: "News") -> "News":
        later = {on: n for on, n in other.issues.items() if n > self.issues.get(on, 0)}
        return News(join(self.clock, other.clock), self.issues | later if later else self.issues)


class Issue(NamedTuple):
    """A call of NCCL, numbered through all threads."""

    number: int
    site: callers.Site


def known_here() -> News:
    host = machine.host
    return News() if host is None else News(host.clock, host.issues)


def learn(news: News | None) -> None:
    if news is not None and (host := machine.host) is not None:
        host.clock, host.issues = known_here() | news


def tell(channel: object) -> None:
    if any(news := known_here()):
        with lock:
            vars(channel)[_NEWS] = vars(channel).get(_NEWS, News()) | news


def hear(channel: object) -> None:
    learn(vars(channel).get(_NEWS))


def note_issue(latest: MutableMapping[Stream, Issue], communicator: Stream, name: str) -> None:
    """Warn if only the timing has put this call after the communicator's last one."""
    if (host := machine.host) is None or host.runs_callback:
        return
    site, last = callers.user_site(), latest.get(communicator)
    known = host.issues.get(communicator, 0)
    latest[communicator] = issue = Issue(next(_numbers), site)
    host.issues = host.issues | {communicator: issue.number}
    if last is not None and last.number > known:
        warnings.warn_explicit(
            f"two threads call one NCCL communicator in no fixed order: {name} here, and the call "
            f"at {callers.describe(callers.line_of(last.site))}. Only the order of this run is "
            "checked, and another can hang. Give each thread a group of its own, or have one wait "
            "for the other.",
            CollectiveWarning,
            *(callers.line_of(site) or ("<torch>", 0)),
        )


@contextlib.contextmanager
def _learning_nothing() -> Iterator[None]:
    before = known_here()
    try:
        yield
    finally:
        if (host := machine.host) is not None:
            host.clock, host.issues = before


def _tell_first(original: Any, channel: object, /, *args: Any, **kwargs: Any) -> Any:
    tell(channel)
    return original(channel, *args, **kwargs)


def _hear_after(original: Any, channel: object, /, *args: Any, **kwargs: Any) -> Any:
    """Order this thread after the method's wait, unless that fails by returning False."""
    if (result := original(channel, *args, **kwargs)) is not False:
        hear(channel)
    return result


# Queues. Each item carries its own news.


def _put(original: Any, channel: Any, item: Any, *args: Any, **kwargs: Any) -> None:
    with lock:
        carried = vars(channel).setdefault(_ITEMS, {}).setdefault(id(item), collections.deque())
        carried.append(known_here())
    try:
        original(channel, item, *args, **kwargs)
    except queue.Full:
        _take_news(channel, item)
        raise
    if getattr(channel, "maxsize", 0) > 0:  # so it may have waited for a get
        hear(channel)


def _get(original: Any, channel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(channel, "maxsize", 0) > 0:
        tell(channel)
    item = original(channel, *args, **kwargs)
    learn(_take_news(channel, item))
    return item


def _take_news(channel: object, item: object) -> News | None:
    with lock:
        items = vars(channel).get(_ITEMS, {})
        news: News | None = items[id(item)].popleft() if id(item) in items else None
        if news is not None and not items[id(item)]:
            del items[id(item)]
    return news


class SimpleQueue(queue.SimpleQueue[Any]):
    """Through which a ``ThreadPoolExecutor`` hands out its work. Python's own cannot be patched."""

    def put_nowait(self, item: Any) -> None:
        self.put(item)

    def get_nowait(self) -> Any:
        return self.get(False)


def _install_queues() -> None:
    vars(queue)["SimpleQueue"] = SimpleQueue
    for kind in (queue.Queue, SimpleQueue):
        wrap(kind, "put")(_put)
        wrap(kind, "get")(_get)
    wrap(queue.Queue, "task_done")(_tell_first)
    wrap(queue.Queue, "join")(_hear_after)


def _install_futures() -> None:
    future_type, module = concurrent.futures.Future, vars(concurrent.futures)["_base"]
    for name in ("set_result", "set_exception"):
        wrap(future_type, name)(_tell_first)

    for name in ("result", "exception"):

        @wrap(future_type, name)
        def wait(original: Any, future: Any, timeout: float | None = None) -> Any:
            try:
                return original(future, timeout)
            finally:
                hear(future)

    @wrap(future_type, "done")
    def done(original: Any, future: Any) -> bool:
        """Answer as ``query()`` does: false at first, if only the timing has made it true."""
        if not original(future):
            return False
        ours = known_here().clock
        is_news = join(ours, vars(future).get(_NEWS, News()).clock) is not ours
        is_pythons = callers.is_in_standard_library(sys._getframe(2).f_code.co_filename)
        may_deny = is_news and not is_pythons and machine.host is not None
        if may_deny and not hasattr(future, "_harness_denied"):
            future._harness_denied = True
            return False
        hear(future)
        return True

    @wrap(future_type, "add_done_callback")
    def add_done_callback(original: Any, future: Any, fn: Any) -> None:
        def callback(finished: Any) -> None:
            hear(finished)
            fn(finished)

        with _learning_nothing():  # though the callback runs here if the future is done
            original(future, callback)

    @wrap(concurrent.futures.ThreadPoolExecutor, "submit")
    def submit(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _learning_nothing():  # from the semaphore that counts the idle workers
            return original(*args, **kwargs)

    # A script imports wait and as_completed before it imports torch, so we patch what they call.
    @wrap(module, "DoneAndNotDoneFutures")
    def conclude_wait(original: Any, done: Any, not_done: Any) -> Any:
        for future in done:
            hear(future)
        return original(done, not_done)

    @wrap(module, "_yield_finished_futures")
    def as_completed(original: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for future in original(*args, **kwargs):
            hear(future)
            yield future


def install() -> None:
    _install_queues()
    _install_futures()
    for kind, senders, receivers in (
        (threading.Event, ["set"], ["wait", "is_set"]),
        (threading.Semaphore, ["release"], ["acquire", "__enter__"]),
        (threading.BoundedSemaphore, ["release"], []),
        (threading.Thread, ["start"], []),
    ):
        for name in senders:
            wrap(kind, name)(_tell_first)
        for name in receivers:
            wrap(kind, name)(_hear_after)

    @wrap(threading.Barrier, "wait")
    def meet(original: Any, barrier: object, /, *args: Any, **kwargs: Any) -> Any:
        tell(barrier)
        return _hear_after(original, barrier, *args, **kwargs)

    @wrap(threading.Thread, "_bootstrap_inner")
    def run(original: Any, thread: threading.Thread) -> None:
        vars(thread)["_harness_host"] = machine.here.thread.host = Host()
        hear(thread)
        original(thread)

    def hear_if_ended(original: Any, thread: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(thread, *args, **kwargs)
        if not is_alive(thread) and (host := vars(thread).get("_harness_host")) is not None:
            learn(News(host.clock, host.issues))
        return result

    is_alive = threading.Thread.is_alive
    for name in ("join", "is_alive"):
        wrap(threading.Thread, name)(hear_if_ended)
