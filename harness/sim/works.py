"""Giving gloo's works what NCCL's have: results on the device, a future, and a timed wait.

Most collectives end by themselves, in gloo's threads. A message ends only inside its ``wait``, and
hangs in a second one, so it and a batch get a ``_Completion`` that does the waiting.
"""

import collections
import datetime
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from harness._compat.dispatcher import functional_waits, native, register
from harness._util.patching import wrap
from harness.sim import in_flight, machine, memory
from harness.sim.operations import leaves, map_tensors
from harness.sim.races import tracking

from_future: Callable[[Future[Any]], dist.Work]
from_future = vars(torch._C._distributed_c10d)["_create_work_from_future"]
_gloo_wait, _gloo_future = dist.Work.wait, dist.Work.get_future
functional_observers: list[Callable[[Any], None]] = []  # told of what has been waited for
futures_of_collectives = weakref.WeakSet[Any]()  # which end with no more help from this rank
_flattened = weakref.WeakSet[dist.Work]()
of_nccl = weakref.WeakSet[dist.Work]()
_NO_TIMEOUT = datetime.timedelta(0)


def host_view(tensor: Tensor) -> Tensor:
    """A work may outlive the caller's tensor, and must still give its result on that device."""
    host = memory.host_view(tensor)
    buffer = memory.backing_of(tensor.untyped_storage()).buffer
    vars(host.untyped_storage()).update(result_device=tensor.device, buffer=buffer)
    return host


def _on_device(host: Tensor) -> Tensor:
    device = getattr(host.untyped_storage(), "result_device", None) if not host.is_sparse else None
    if device is None:
        return host
    tensor = memory.to_sim(host, device)
    backing, buffer = (
        memory.backing_of(tensor.untyped_storage()),
        vars(host.untyped_storage())["buffer"],
    )
    if backing.buffer is None and buffer is not None:  # only the work has kept it alive
        backing.buffer, buffer.is_freed = buffer, False
    return tensor


def _results_of(work_is_flattened: bool, hosts: Any) -> Any:
    if not work_is_flattened:
        return map_tensors(_on_device, hosts)
    device = vars(hosts[0].untyped_storage())["result_device"]
    return [memory.to_sim(torch.stack(hosts), device)]


def flatten_results(work: dist.Work) -> None:
    """NCCL gathers equal shapes into one tensor first, and that is what its work gives."""
    _flattened.add(work)


def finished(results: Sequence[Tensor] = ()) -> dist.Work:
    future = Future[Any]()
    future.set_result(list(results))
    return from_future(future)


def followed_by(
    parts: Sequence[dist.Work], outputs: list[Tensor], last_step: Callable[[], object]
) -> dist.Work:
    """A work that ends with ``last_step``, which runs in gloo's thread once the parts are done."""
    futures = [_gloo_future(part) for part in parts]
    together = futures[0] if len(futures) == 1 else torch.futures.collect_all(futures)
    return ending_with(together, outputs, last_step)


def ending_with(
    future: Future[Any], outputs: list[Tensor], last_step: Callable[[], object]
) -> dist.Work:
    def finish(done: Future[Any]) -> list[Tensor]:
        try:
            done.value()  # raises gloo's error
            with torch.inference_mode():  # in which the caller may have made the tensors
                last_step()
        except Exception as error:
            for output in outputs:
                vars(output.untyped_storage())["failure"] = str(error)
            raise
        return outputs

    return from_future(future.then(finish))


def _functional_wait(wait: Callable[[Any], Any], awaited: Tensor | list[Tensor]) -> Any:
    """C++ learns of no error from a work made of a future, so its outputs carry the message."""
    __tracebackhide__ = True
    with tracking.acting_as(None):
        result = wait(awaited)
    for observer in functional_observers:
        observer(awaited)
    for tensor in leaves(awaited):
        if tensor.layout is torch.strided and tensor.device.type == machine.TYPE:
            host = memory.backing_of(tensor.untyped_storage()).host
            in_flight.end_earlier(host)
            if (failure := vars(host).pop("failure", None)) is not None:
                raise RuntimeError(failure)
    return result


class _Completion:
    """Waits for the parts of a work, once: in the caller's thread, or in its own for a future."""

    future: Future[Any] | None = None

    def __init__(
        self,
        parts: Sequence[dist.Work] | None,
        results: list[Tensor],
        check: Callable[[], None],
    ) -> None:
        self.results = results
        self.is_done = False
        self._parts = None if parts is None else collections.deque(parts)
        self._check = check
        self._lock = threading.Lock()

    def wait(self, work: dist.Work, timeout: datetime.timedelta) -> None:
        __tracebackhide__ = True
        if self.future is None:
            self._finish(work, timeout)
        else:
            _wait_for_future(self.future, timeout)

    def watch(self, work: dist.Work) -> Future[Any]:
        new = Future[Any]()
        future: Future[Any] = vars(self).setdefault("future", new)  # two threads may ask at once
        if future is new:
            if self.is_done:
                future.set_result(self.results)
            else:
                threading.Thread(target=self._report, args=(work, future), daemon=True).start()
        return future

    def _report(self, work: dist.Work, future: Future[Any]) -> None:
        try:
            self._finish(work, _NO_TIMEOUT)
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(self.results)

    def _finish(self, work: dist.Work, timeout: datetime.timedelta) -> None:
        __tracebackhide__ = True
        with self._lock:
            if self._parts is None:
                wait_on_gloo(work, timeout)
                self._parts = collections.deque()
            while self._parts:
                wait_on_gloo(self._parts[0], timeout)
                self._parts.popleft()
            if not self.is_done:
                self._check()
                self.is_done = True


_completions: weakref.WeakKeyDictionary[dist.Work, _Completion] = weakref.WeakKeyDictionary()


def complete_by_waiting(
    work: dist.Work,
    parts: Sequence[dist.Work] | None,
    results: list[Tensor],
    check: Callable[[], None],
) -> None:
    """``work`` ends when ``parts`` have, or with None when it has itself, and ``check`` passes."""
    _completions[work] = _Completion(parts, results, check)


def future_of(work: dist.Work) -> Future[Any]:
    """Of a message or a batch. A thread then waits for it."""
    return _completions[work].watch(work)


class WorkOfBatch(dist.Work):
    """Stands for all calls of a batch. It is a subclass so that C++, too, waits through Python."""


def wait_on_gloo(work: dist.Work, timeout: datetime.timedelta = _NO_TIMEOUT) -> bool:
    """A work that was made from a future takes no timeout, and keeps its error to itself."""
    __tracebackhide__ = True
    try:
        result = _gloo_wait(work, timeout)
    except RuntimeError as error:
        if "FutureWrappingWork::wait() with finite timeout" not in str(error):
            raise
        _wait_for_future(_gloo_future(work), timeout)
        return True
    try:
        future = _gloo_future(work)
    except RuntimeError:  # a message has none
        return result
    if future is not None and future.done():
        future.value()
    return result


def _wait_for_future(future: Future[Any], timeout: datetime.timedelta) -> None:
    __tracebackhide__ = True
    if timeout:
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        if not done.wait(timeout.total_seconds()):
            where = machine.where()
            raise RuntimeError(f"Operation timed out after {timeout}. Awaited at {where}.")
    future.wait()


def _timeout_error(timeout: datetime.timedelta) -> dist.DistBackendError:
    """Programs know it by its type and its first words."""
    return dist.DistBackendError(
        "Watchdog caught collective operation timeout: the work ran for "
        f"{timeout.total_seconds() * 1000:.0f} milliseconds before timing out. "
        f"Awaited at {machine.where()}."
    )


def install() -> None:
    for name in functional_waits():
        register(name, "PrivateUse1", functools.partial(_functional_wait, native(name)))

    @wrap(dist.Work, "wait")
    def wait(original: Any, work: dist.Work, timeout: datetime.timedelta = _NO_TIMEOUT) -> bool:
        __tracebackhide__ = True
        try:
            if (completion := _completions.get(work)) is None:
                return wait_on_gloo(work, timeout)
            completion.wait(work, timeout)
        except RuntimeError as error:
            if timeout and work in of_nccl and "timed out" in str(error).lower():
                raise _timeout_error(timeout) from None
            raise
        return True

    @wrap(dist.Work, "is_completed")
    def is_completed(original: Any, work: dist.Work) -> bool:
        if (completion := _completions.get(work)) is None:
            return bool(original(work))
        return completion.is_done or completion.watch(work).done()

    for name in ("synchronize", "block_current_stream"):  # which on NCCL do what a wait does

        @wrap(dist.Work, name)
        def order_stream(original: Any, work: dist.Work) -> None:
            __tracebackhide__ = True
            work.wait()

    @wrap(dist.Work, "result")
    def result(original: Any, work: dist.Work) -> Any:
        completion = _completions.get(work)
        hosts = original(work) if completion is None else completion.results
        return _results_of(work in _flattened, hosts)

    @wrap(dist.Work, "get_future")
    def get_future(original: Any, work: dist.Work) -> Any:
        completion = _completions.get(work)
        future = original(work) if completion is None else completion.watch(work)
        if completion is None:
            futures_of_collectives.add(future)
        is_flattened = work in _flattened
        return future.then(lambda done: _results_of(is_flattened, done.value()))
