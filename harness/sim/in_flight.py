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
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from harness._compat.autograd import unobserved
from harness._util.patching import wrap
from harness.collectives.buffers import Index, Use
from harness.collectives.in_rank import syncs
from harness.sim import pending
from harness.sim.pending import Pending

_gloo_future = dist.Work.get_future
_Line = collections.deque[tuple[int, Pending]]  # in the order of issue, each with its number


class InFlight:
    """The calls of one group that may not have ended."""

    def __init__(self) -> None:
        self._collectives = _Line()
        # By communicator: the group's is under None, and a pair's under the peer.
        self._lines: dict[int | None, _Line] = collections.defaultdict(_Line)
        # gloo ends a message only inside a wait, and cancels one whose work is dropped.
        self._messages: dict[Pending, dist.Work] = {}
        self._index = Index[Pending]()
        self._count = 0
        self._lock = threading.RLock()
        _groups.add(self)

    def conflicts(self, uses: list[Use]) -> list[Pending]:
        with self._lock:
            return self._index.conflicts(uses)

    def add_collective(
        self, work: dist.Work, device_index: int, uses: list[Use], outputs: Sequence[Tensor]
    ) -> None:
        future = _gloo_future(work)  # which, unlike its work, is done while its own callbacks run
        call = Pending(device_index, uses, lambda: future)
        call.future = future
        with self._lock:
            if end_earlier := self._add(work, call, None, blocks=True):
                for output in outputs:  # a functional wait knows only the tensor
                    vars(output.untyped_storage())["end_earlier"] = end_earlier
            self._collectives.append((self._count, call))

    def add_messages(
        self, work: dist.Work, call: Pending, pair: int | None, has_collectives: bool
    ) -> Callable[[], object]:
        """For a send, a recv or a batch. Returns what to call when it has ended."""
        with self._lock:
            self._add(work, call, pair, blocks=has_collectives)
            self._messages[call] = work
        return functools.partial(_discard, weakref.ref(self), call)

    def abandon(self) -> None:
        with self._lock:
            for call in (*self._messages, *(call for _, call in self._collectives)):
                call.forget()
            self._messages.clear()

    def end_on(self, device_index: int) -> None:
        __tracebackhide__ = True
        for call, work in list(self._messages.items()):
            if call.device_index == device_index:
                with unobserved():
                    try:
                        work.wait()
                    finally:
                        _discard(weakref.ref(self), call)
        with self._lock:
            numbers = [n for n, call in self._collectives if call.device_index == device_index]
        if numbers:
            self._end_before(numbers[-1] + 1)

    def end_all(self) -> None:
        """An error is for a call's own wait to raise, or for the collective checks to explain."""
        for work in list(self._messages.values()):
            with unobserved(), contextlib.suppress(RuntimeError):
                work.wait()
        self._end_before(self._count + 1)

    def _add(
        self, work: dist.Work, call: Pending, pair: int | None, *, blocks: bool
    ) -> Callable[[], None] | None:
        """Make a wait for ``work`` end the earlier calls: collectives at once if it ``blocks``."""
        self._count += 1
        self._index.add(call)
        line = self._lines[pair]
        if self._oldest(self._collectives) is None:
            blocks = False
        has_earlier = self._oldest(line) is not None
        line.append((self._count, call))
        if not (blocks or has_earlier):
            return None
        _earlier[work] = end = functools.partial(self._note_wait, self._count, line, blocks)
        return end

    def _note_wait(self, number: int, line: _Line, blocks: bool) -> None:
        if blocks:
            self._end_before(number)
        with self._lock:
            while (oldest := self._oldest(line)) and oldest[0] < number:
                pending.overdue.append(line.popleft()[1])

    def _end_before(self, number: int) -> None:
        while (oldest := self._oldest(self._collectives)) and oldest[0] < number:
            oldest[1].end()

    def _oldest(self, line: _Line) -> tuple[int, Pending] | None:
        """The first that has not ended. Those before it are dropped."""
        with self._lock:
            while line and line[0][1].has_ended():
                line.popleft()[1].forget()
            return line[0] if line else None


_groups = weakref.WeakSet[InFlight]()
_earlier = weakref.WeakKeyDictionary[dist.Work, Callable[[], None]]()


def _discard(owner: weakref.ref[InFlight], call: Pending) -> None:
    call.forget()
    if (group := owner()) is not None:
        group._messages.pop(call, None)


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
