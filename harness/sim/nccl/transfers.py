"""gloo's part of a call: moving the bytes, which goes on after the call has returned."""

import datetime
import math
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from harness._util.callers import where
from harness.collectives.buffers import Use
from harness.collectives.in_rank.waits import Follower
from harness.sim.machine.pending import Queued, Task, pending

NO_TIMEOUT = datetime.timedelta(0)
from_future: Callable[[Any], dist.Work]
from_future = vars(torch._C._distributed_c10d)["_create_work_from_future"]
_gloo_wait, gloo_future = dist.Work.wait, dist.Work.get_future
_Future: Any = torch._C.Future
_future_wait, _when_done = _Future.wait, _Future.add_done_callback
_NO_TIMED_WAIT = "FutureWrappingWork::wait() with finite timeout"
_SMALL_SEND, _MOST_UNWATCHED = 2**16, 32
_unwatched: list["Transfer"] = []  # sends, which hold a copy until they are seen to end
_CLOSED = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Socket (unexpectedly )?closed|pair closure"
)


class Transfer(Task):
    """A collective, which ends by itself in gloo's threads, or a message.

    gloo ends a message only inside a wait, hangs in a second one, and cancels it if its work is
    dropped. So that is waited for once: by the caller, or by a thread if the caller cannot block.
    """

    name = ""
    timeout = math.inf
    waited = 0.0  # seconds, by the watchdog's count
    is_aborted = False
    is_lost = False  # a peer has closed its connection
    on_loss: Callable[["Transfer"], bool] = staticmethod(lambda _: False)
    """Tells whether the call hangs from then on, as NCCL's does."""
    abort: Callable[[], None] = staticmethod(lambda: None)
    _work: dist.Work | None = None
    _future: Any = None
    _is_watched = _is_expected = False
    _may_wait_in_gloo = True

    def __init__(self, uses: list[Use], channel: Hashable, follower: Follower) -> None:
        """A message has a ``channel``, in which gloo ends one after another."""
        super().__init__(uses, ())
        self.follower, self._channel = follower, channel
        self._waiting = threading.Lock()
        self._unfinished = threading.Lock()  # until gloo is done
        self._unfinished.acquire()
        self._hangs: threading.Lock | None = None

    def start(self, launch: Callable[[], dist.Work]) -> None:
        try:
            work = launch()
        except RuntimeError as error:
            if not _CLOSED.search(str(error)):
                raise
            with self._waiting:
                self._conclude(error)
        else:
            self._work, self._future = work, None if self._channel else gloo_future(work)

    def wait(self, seconds: float | None = None) -> bool:
        if self.is_over:
            return True
        if not all(each.wait(seconds) for each in self.after):  # which start it
            return False
        if self._hangs is None:
            future = self._future
            if seconds is None or self._work is None or (future is not None and future.done()):
                self._wait_on_gloo()
            elif seconds and future is not None and self._may_wait_in_gloo:
                self._wait_briefly(seconds)
            elif future is None or seconds:
                self.watch()
                if _passes(self._unfinished, seconds):
                    self._wait_on_gloo()
        if self._hangs is not None:
            _passes(self._hangs, seconds)
        return self.is_over

    def refresh(self) -> None:
        if not self._channel:  # or it would take a thread
            self.wait(0)

    def block(self) -> None:
        if not self.is_over:
            self.is_buffered = False  # so the watchdog times it
            self.follower.block(self.wait)
        if self.is_failing:
            assert self.error is not None
            self.follower.failed(self.error)
        super().block()

    def expect(self) -> None:
        """Note that the program relies on this message to end."""
        pending.put_on_stream(self, self.launch)
        if self.nbytes and not self._is_expected:  # a send, which nothing else may ever wait for
            self._is_expected = True
            _unwatched.append(self)
            if self.nbytes > _SMALL_SEND or len(_unwatched) > _MOST_UNWATCHED:  # it takes a thread
                while _unwatched:
                    _unwatched.pop(0).watch()

    def watch(self) -> None:
        """See to it that its end is noticed."""
        if self._is_watched or self.is_over:
            return
        if self._channel:
            self._is_watched = True
            pending.queue(("ends", self._channel), Queued(self._wait_on_gloo, [], self.after))
        elif (future := self._future) is not None:
            self._is_watched, release = True, self._unfinished.release
            _when_done(future, lambda _: release())

    def fail(self, error: Exception) -> None:
        """End it with that error, and abort its communicator."""
        self.error = error
        self.abort()
        self.give_up()
        pending.add(self)  # so that the program's next wait meets the error
        pending.put_on_stream(self, self.launch)

    def give_up(self) -> None:
        """Count it as over, and wake those who wait for a peer that is gone."""
        if not self.is_over:
            self.after, self.is_over, self.is_aborted = (), True, True
            if self._hangs is not None:
                self._hangs.release()

    def _wait_briefly(self, seconds: float) -> None:
        """Wait with no callback, for which gloo's thread would need the GIL."""
        try:
            if (work := self._work) is not None:
                _gloo_wait(work, datetime.timedelta(milliseconds=math.ceil(seconds * 1000)))
        except RuntimeError as error:  # its own is in its future too
            self._may_wait_in_gloo = _NO_TIMED_WAIT not in str(error)
        else:
            self._wait_on_gloo()

    def _wait_on_gloo(self) -> None:
        with self._waiting:
            if self.is_over or self._hangs is not None:
                return
            try:
                if self._future is not None:
                    _future_wait(self._future)
                elif self._work is not None:
                    wait_on_gloo(self._work)
            except Exception as error:
                self._conclude(error)
            else:
                self._conclude(None)

    def _conclude(self, error: Exception | None) -> None:
        self._work = self._future = None  # and with them the tensors
        if error is not None and self.error is None and not self.is_over:
            self.error = error.with_traceback(None)
            if _CLOSED.search(str(error)):
                self.follower.lost_peer()
                self.is_lost, self.error = True, _remote_error(self.name)
                if self.on_loss(self):
                    (hangs := threading.Lock()).acquire()
                    self.error, self._hangs = None, hangs
        if self._hangs is None:
            self.end()
        if self.is_over and self.error is None:
            self.follower = Follower()  # under verify=True the other one holds the tensors
        if self._channel:
            self._unfinished.release()


def _passes(lock: threading.Lock, seconds: float | None) -> bool:
    if is_free := lock.acquire(True, -1 if seconds is None else seconds):
        lock.release()
    return is_free


def _remote_error(name: str) -> Exception:
    return dist.DistBackendError(
        f"NCCL error in {name}: remote process exited or there was a network error "
        "(ncclRemoteError), so the call could only time out."
    )


def wait_on_gloo(work: dist.Work, timeout: datetime.timedelta = NO_TIMEOUT) -> bool:
    """Wait for a work. One made from a future takes no timeout, and hides its error."""
    try:
        result = _gloo_wait(work, timeout)
    except RuntimeError as error:
        if _NO_TIMED_WAIT not in str(error):
            raise
        done, future = threading.Event(), gloo_future(work)
        future.add_done_callback(lambda _: done.set())
        if not done.wait(timeout.total_seconds()):
            raise RuntimeError(
                f"Operation timed out after {timeout}. Awaited at {where()}."
            ) from None
        result = True
    try:
        future = gloo_future(work)
    except RuntimeError:  # a message has none
        return result
    if future is not None and future.done():
        future.value()
    return result


def finished(results: Sequence[Tensor] = (), *, is_for_cpp: bool = False) -> dist.Work:
    """Make a work that is complete. Only ``fork`` gives its future a type that all C++ can read."""
    if results and is_for_cpp:
        return from_future(torch._C.fork(list, results))
    (future := _Future([])).set_result([*results])
    return from_future(future)


def followed_by(
    parts: Sequence[dist.Work], outputs: list[Tensor], last_step: Callable[[], object]
) -> dist.Work:
    """A work that ends with ``last_step``, which runs in gloo's thread once the parts are done."""
    futures = [gloo_future(part) for part in parts]

    def finish(done: Future[Any]) -> list[Tensor]:
        done.value()  # raises gloo's error
        with torch.inference_mode():  # in which the caller may have made the tensors
            last_step()
        return outputs

    together = futures[0] if len(futures) == 1 else torch.futures.collect_all(futures)
    return from_future(together.then(finish))
