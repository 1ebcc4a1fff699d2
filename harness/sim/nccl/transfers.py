"""gloo's part of a call: moving the bytes, which may go on after the call has returned."""

import collections
import contextlib
import datetime
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from harness._compat.autograd import unobserved
from harness._util.callers import where
from harness.collectives.buffers import Use

NO_TIMEOUT = datetime.timedelta(0)
from_future: Callable[[Future[Any]], dist.Work]
from_future = vars(torch._C._distributed_c10d)["_create_work_from_future"]
_gloo_wait, gloo_future = dist.Work.wait, dist.Work.get_future


class Transfer:
    """A collective, which ends by itself in gloo's threads, or else a message or a batch.

    gloo ends a message only inside a wait, hangs in a second one, and cancels it if its work is
    dropped. So those ``parts`` are waited for once: by the caller, or by a thread for a future.
    """

    _future: Future[Any] | None = None  # which, unlike a work, is done while its callbacks run

    def __init__(
        self,
        parts: Sequence[dist.Work],
        uses: list[Use],
        device_index: int,
        confirm: Callable[[], None] | None = None,
    ) -> None:
        """Messages have ``confirm``, which may raise once their parts have ended."""
        self.uses, self.device_index = uses, device_index
        self.ends_by_itself = confirm is None
        self._is_over = False
        if confirm is None:
            self._future = gloo_future(parts[0])
        else:
            self._parts, self._confirm = collections.deque(parts), confirm
            self._lock = threading.Lock()

    def has_ended(self) -> bool:
        future = self._future
        return self._is_over or (future is not None and future.done())

    def wait(self, timeout: datetime.timedelta = NO_TIMEOUT) -> None:
        if (future := self._future) is not None:
            _wait_for_future(future, timeout)
        elif not self.ends_by_itself:
            self._finish(timeout)

    def end(self) -> None:
        """Block until it has ended. An error is left for the call's own wait to raise."""
        if not self.has_ended():
            with unobserved(), contextlib.suppress(Exception):
                self.future().wait()

    def future(self) -> Future[Any]:
        new = Future[Any]()
        future: Future[Any] = vars(self).setdefault("_future", new)  # two threads may ask at once
        if future is new and self._is_over:
            future.set_result(None)
        elif future is new:
            threading.Thread(target=self._report, args=(future,), daemon=True).start()
        return future

    def forget(self) -> None:
        """Count it as ended, and let go of its tensors."""
        self._is_over = True
        if self.ends_by_itself:
            vars(self).pop("_future", None)
        else:
            self._parts = collections.deque()

    def _report(self, future: Future[Any]) -> None:
        try:
            self._finish(NO_TIMEOUT)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    def _finish(self, timeout: datetime.timedelta) -> None:
        with self._lock:
            parts = self._parts
            while parts:
                wait_on_gloo(parts[0], timeout)
                parts.popleft()
            if not self._is_over:
                self._confirm()
                self._is_over = True


def wait_on_gloo(work: dist.Work, timeout: datetime.timedelta = NO_TIMEOUT) -> bool:
    """Wait for a work. One made from a future takes no timeout, and hides its error."""
    try:
        result = _gloo_wait(work, timeout)
    except RuntimeError as error:
        if "FutureWrappingWork::wait() with finite timeout" not in str(error):
            raise
        _wait_for_future(gloo_future(work), timeout)
        return True
    try:
        future = gloo_future(work)
    except RuntimeError:  # a message has none
        return result
    if future is not None and future.done():
        future.value()
    return result


def _wait_for_future(future: Future[Any], timeout: datetime.timedelta) -> None:
    if timeout:
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        if not done.wait(timeout.total_seconds()):
            raise RuntimeError(f"Operation timed out after {timeout}. Awaited at {where()}.")
    future.wait()


def finished(results: Sequence[Tensor] = ()) -> dist.Work:
    future = Future[Any]()
    future.set_result(list(results))
    return from_future(future)


def followed_by(
    parts: Sequence[dist.Work], outputs: list[Tensor], last_step: Callable[[], object]
) -> dist.Work:
    """A work that ends with ``last_step``, which runs in gloo's thread once the parts are done."""
    futures = [gloo_future(part) for part in parts]

    def finish(done: Future[Any]) -> list[Tensor]:
        try:
            done.value()  # raises gloo's error
            with torch.inference_mode():  # in which the caller may have made the tensors
                last_step()
        except Exception as error:
            for output in outputs:  # C++ learns of no error from a work made of a future
                vars(output.untyped_storage())["failure"] = str(error)
            raise
        return outputs

    together = futures[0] if len(futures) == 1 else torch.futures.collect_all(futures)
    return from_future(together.then(finish))
