"""Making gloo's works end when NCCL's are known to have, though nothing has waited for them.

NCCL ends a communicator's collectives in order, where gloo runs two at a time. And a device that
has been synchronized has ended all its calls, as has a group that is being destroyed.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from harness._compat.autograd import unobserved
from harness._util.patching import wrap
from harness.collectives.in_rank import syncs

_gloo_future = dist.Work.get_future


class _Collective(NamedTuple):
    number: int
    device_index: int
    future: Future[Any]  # which, unlike its work, is done while its own callbacks run


class InFlight:
    """The calls of one group that may not have ended."""

    def __init__(self) -> None:
        self._collectives: collections.deque[_Collective] = collections.deque()
        self._count = 0
        # gloo ends a message only inside a wait, and cancels one whose work is dropped.
        self._messages: dict[int, tuple[dist.Work, int]] = {}  # by the work's id, with its device
        self._lock = threading.RLock()
        _groups.add(self)

    def add_collective(self, work: dist.Work, device_index: int, outputs: Sequence[Tensor]) -> None:
        self._drop_ended()
        if self._collectives:
            self.put_behind_the_others(work)
            for output in outputs:  # a functional wait knows only the tensor
                vars(output.untyped_storage())["end_earlier"] = _earlier[work]
        with self._lock:
            self._collectives.append(_Collective(self._count, device_index, _gloo_future(work)))
            self._count += 1

    def put_behind_the_others(self, work: dist.Work) -> None:
        """A wait for ``work`` will also end the collectives so far."""
        _earlier[work] = functools.partial(self._end_before, self._count)

    def add_messages(self, work: dist.Work, device_index: int) -> Callable[[], object]:
        """For a send, a recv or a batch. Returns what to call when it has ended."""
        self._messages[id(work)] = work, device_index
        return functools.partial(_discard, weakref.ref(self), id(work))

    def abandon(self) -> None:
        with self._lock:
            self._collectives.clear()
            self._messages.clear()

    def end_on(self, device_index: int) -> None:
        __tracebackhide__ = True
        for key, (work, index) in list(self._messages.items()):
            if index == device_index:
                with unobserved():
                    try:
                        work.wait()
                    finally:
                        self._messages.pop(key, None)
        with self._lock:
            numbers = [c.number for c in self._collectives if c.device_index == device_index]
        if numbers:
            self._end_before(numbers[-1] + 1)

    def end_all(self) -> None:
        """An error is for a call's own wait to raise, or for the collective checks to explain."""
        for work, _ in list(self._messages.values()):
            with unobserved(), contextlib.suppress(RuntimeError):
                work.wait()
        self._end_before(self._count)

    def _end_before(self, number: int) -> None:
        while (oldest := self._drop_ended()) and oldest.number < number:
            with unobserved(), contextlib.suppress(RuntimeError):  # it is for its own wait to raise
                oldest.future.wait()

    def _drop_ended(self) -> _Collective | None:
        """Returns the oldest that is left."""
        with self._lock:
            while self._collectives and self._collectives[0].future.done():
                self._collectives.popleft()
            return self._collectives[0] if self._collectives else None


_groups = weakref.WeakSet[InFlight]()
_earlier = weakref.WeakKeyDictionary[dist.Work, Callable[[], None]]()


def _discard(owner: weakref.ref[InFlight], key: int) -> None:
    if (group := owner()) is not None:
        group._messages.pop(key, None)


class _Synchronizer(syncs.Listener):
    def device_synchronized(self, index: int) -> None:
        __tracebackhide__ = True
        for group in list(_groups):
            group.end_on(index)


def end_earlier(host: object) -> None:
    """After a functional wait for the tensor with that host storage."""
    if end := vars(host).pop("end_earlier", None):
        end()


def install() -> None:
    syncs.listeners.append(_Synchronizer())

    @wrap(dist.Work, "wait")
    def wait(original: Any, work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = original(work, *args, **kwargs)
        if end := _earlier.get(work):
            end()
        return result

    @wrap(dist.Work, "is_completed")
    def is_completed(original: Any, work: dist.Work) -> bool:
        if not original(work):
            return False
        if end := _earlier.get(work):
            end()  # which have started, since gloo takes them in order
        return True

    @wrap(dist.Work, "get_future")
    def get_future(original: Any, work: dist.Work) -> Any:
        future, end = original(work), _earlier.get(work)
        if end is None:
            return future

        def after_the_earlier(done: Future[Any]) -> Any:
            end()
            return done.value()

        return future.then(after_the_earlier)
