"""Futures of GPU work. Waiting for one orders the current stream, and a callback gets its own.

NCCL's future is complete as soon as its call is queued, so its callbacks run in ``then``. Here they
run later, in gloo's thread, and the model takes them as run by the thread that attached them. A
callback may launch collectives, so it is given the time to before its group's next one is launched.
"""

import contextlib
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness._util.patching import wrap
from harness.sim import callbacks, machine, streams
from harness.sim.races import collectives, known, tracking
from harness.sim.races.buffers import Buffer
from harness.sim.races.clocks import NOTHING, Clock, Host, join


@dataclasses.dataclass(eq=False)
class _Promise:
    """What the model knows of a future. The clocks are filled in before the future is done."""

    index: int | None  # the device. None for a future of the program's that names no device.
    event: Clock = dataclasses.field(default_factory=dict)
    hosts_clock: Clock = dataclasses.field(default_factory=dict)  # of the thread that completed it
    is_certain: bool = False  # to be done once its collective is, with no help from the program
    group: Any = None  # the stream of that collective, if it is NCCL's


class _InCallback(threading.local):
    depth = 0


_promises = weakref.WeakKeyDictionary[Any, _Promise]()
_unfinished: dict[threading.Event, tuple[Any, _Promise]] = {}  # callbacks that are certain to run
_in_callback = _InCallback()
_turns = itertools.count()


def _buffers_in(value: Any) -> list[Buffer]:
    tensors = [each for each in tree_leaves(value) if type(each) in (Tensor, torch.nn.Parameter)]
    return collectives.buffers_in(tensors)


def _value_of(future: Any) -> Any:
    with contextlib.suppress(Exception):  # its owner will meet the error
        return future.value()


def _take(promise: _Promise, value: Any) -> None:
    """As torch does for a wait and before a callback."""
    tracking.wait_on_host(promise.hosts_clock)
    if promise.index is not None:
        current = tracking.here.thread.timeline(promise.index)
        tracking.wait(current, promise.event)
        for buffer in _buffers_in(value):
            buffer.record_stream(current)


def _keep(promise: _Promise, value: Any) -> None:
    if (host := tracking.current_host()) is not None:
        promise.hosts_clock = host.clock
        if promise.index is not None:
            promise.event = tracking.record(tracking.here.thread.timeline(promise.index))
            for buffer in _buffers_in(value):
                buffer.promised = promise.event


def _promise_end(future: Any, flight: collectives.Flight) -> None:
    op = flight.op
    _promises[future] = _Promise(
        op.timeline.device, op.end(), NOTHING, not flight.is_message, flight.is_nccl and op.timeline
    )
    for buffer in flight.buffers:
        buffer.promised = op.end()


def _promise_of(future: Any, value: Any) -> _Promise:
    """``collect_all`` hands out new objects for the same futures. Their tensors still tell."""
    if (promise := _promises.get(future)) is not None:
        return promise
    promise = _Promise(None)
    for buffer in _buffers_in(value):
        if buffer.promised is not None and not isinstance(future, torch.futures.Future):
            promise.index = buffer.made.timeline.device
            promise.event = join(promise.event, buffer.promised)
    return promise


def _attach(original: Any, future: Any, callback: Callable[[Any], Any]) -> Any:
    host, source = tracking.current_host(), _promises.get(future)
    if host is None or callbacks.is_ours(callback):
        following = original(future, callback)
        if following is not None and source is not None:
            _promises[following] = source
        return following
    source = source or _Promise(None)
    if isinstance(future, torch.futures.Future):
        source = _promises.setdefault(future, source)
    result = _Promise(source.index, is_certain=source.is_certain, group=source.group)
    finished = threading.Event()
    if source.is_certain:
        _unfinished[finished] = future, source
    run = functools.partial(_run, [callback], source, result, host.clock, next(_turns), finished)
    if (following := original(future, run)) is not None:
        _promises[following] = result
    return following


def _run(
    held: list[Callable[[Any], Any]],
    source: _Promise,
    result: _Promise,
    attached_after: Clock,
    turn: int,
    finished: threading.Event,
    done: Any,
) -> Any:
    __tracebackhide__ = True
    stream = None if source.index is None else streams.for_callback(source.index, turn)
    _promises[done] = source
    _in_callback.depth += 1
    try:
        with tracking.acting_as(Host(attached_after, runs_callback=True)), streams.stream(stream):
            _take(source, [_value_of(done), known.lacking_record_stream(held[0])])
            value = held.pop()(done)  # so that its closure's tensors die now, whatever the timing
            _keep(result, value)
            return value
    finally:
        _in_callback.depth -= 1
        _unfinished.pop(finished, None)
        with tracking.acting_as(None):
            finished.set()


def _finish_callbacks(is_wanted: Callable[[_Promise], bool] = lambda _: True) -> None:
    """On a GPU they have run by now: their work is queued, and their collectives are launched."""
    while _unfinished and not _in_callback.depth:
        due = [each for each in tuple(_unfinished.items()) if is_wanted(each[1][1])]
        if not due:
            return
        with tracking.acting_as(None):
            for finished, (future, _) in due:
                _wait_as_ddp(future)  # in which the collective checks can see a deadlock
                finished.wait()


def _wait_as_ddp(future: Any) -> None:
    with contextlib.suppress(Exception):  # DDP meets the error in its own wait
        future.wait()


def reset() -> None:
    _unfinished.clear()


def install() -> None:
    tracking.before_synchronizing.append(_finish_callbacks)
    collectives.before_launching.append(
        lambda streams: _finish_callbacks(lambda promise: promise.group in streams)
    )
    for name in ("then", "add_done_callback"):
        wrap(torch._C.Future, name)(_attach)

    @wrap(dist.Work, "get_future")
    def get_future(original: Any, work: dist.Work) -> Any:
        future = original(work)
        if (flight := collectives.flight_of(work)) is not None:
            _promise_end(future, flight)
        return future

    @wrap(dist.Reducer, "_run_allreduce_hook")
    def reduce_bucket(original: Any, reducer: Any, bucket: Any) -> Any:
        """DDP's own hooks get their future from C++."""
        with collectives.collecting() as flights:
            future = original(reducer, bucket)
        if flights:
            _promise_end(future, flights[-1])
        return future

    @wrap(torch._C.Future, "wait")
    def wait(original: Any, future: Any) -> Any:
        __tracebackhide__ = True
        value = original(future)
        if tracking.current_host() is not None:
            _take(_promise_of(future, value), value)
        return value

    @wrap(torch.futures.Future, "__init__")
    def make(original: Any, future: Any, *, devices: Any = None) -> None:
        original(future)  # torch would ask the device's allocator, which the simulator lacks
        _promises[future] = _Promise(machine.index_of(devices[0]) if devices else None)

    @wrap(torch.futures.Future, "set_result")
    def set_result(original: Any, future: Any, result: Any) -> None:
        if (promise := _promises.get(future)) is not None:
            _keep(promise, result)
        original(future, result)

    @wrap(dist, "_register_comm_hook")
    def register_hook(original: Any, reducer: Any, state: Any, hook: Any) -> None:
        @functools.wraps(hook)
        def awaited(state: Any, bucket: Any) -> Any:
            future = hook(state, bucket)
            if tracking.current_host() is not None:
                collectives.wait_as_torch_does(functools.partial(_wait_as_ddp, future))
            return future

        original(reducer, state, awaited)
