"""NCCL's works: what a wait orders, polling, futures, and results on the device."""

import contextlib
import datetime
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness._compat.dispatcher import functional_waits, has_kernel, native, op_names, register
from harness._util import callers
from harness._util.callers import where
from harness._util.patching import wrap
from harness.collectives.in_rank.nccl import OrderRules
from harness.sim.machine import captures, machine
from harness.sim.machine.clocks import NOTHING, Event, Poll, Stream
from harness.sim.machine.pending import pending
from harness.sim.memory import storages
from harness.sim.memory.breakdown import ACTIVATIONS, COMMUNICATION, OTHER
from harness.sim.nccl import futures, transfers, watchdog
from harness.sim.nccl.operations import Operation
from harness.sim.nccl.streams import GroupStreams, Request
from harness.sim.nccl.transfers import NO_TIMEOUT, Transfer, gloo_future, wait_on_gloo
from harness.sim.ops import host_ops, recording
from harness.sim.ops.schemas import map_tensors


class Call:
    """A collective, a message or a batch that has been launched. A work stands for one."""

    parts: Sequence[Transfer] = ()  # of a call of NCCL's, one for each operation
    first_meeting: Callable[[], None] | None = (
        None  # so its wait blocks the host, and then calls this
    )
    stacked: Sequence[
        Tensor
    ] = ()  # NCCL gathers equal shapes into one tensor, and its work gives that
    _held: Sequence[storages.Backing] = ()

    def __init__(
        self,
        operations: Sequence[Operation],
        request: Request,
        streams: GroupStreams,
        communicator: Stream,
        rules: OrderRules | None,
    ) -> None:
        """Launch it on its stream. ``rules`` is None in a group of gloo's."""
        self.communicator, self.rules, self.poll = communicator, rules, Poll()
        self.is_async = rules is None or any(each.is_async for each in operations)
        self.is_message = any(each.is_message for each in operations)
        self.launch = streams.launch(communicator, request, self.is_async)
        end = NOTHING if self.launch is None else self.launch.end()
        self.promise = futures.Promise(communicator.device_index, end)
        if self.launch is not None:
            touches = request.touches + request.copied
            for backing, _, _ in touches:
                vars(backing.host)["promise"] = self.promise
            machine.observers.tell("issued", self, touches)
            self._hold_memory([backing for backing, _, _ in touches], request.flat_bytes)

    def follow(self, parts: Sequence[Transfer]) -> None:
        """Make waits for its stream cover the collectives. A message needs a wait of its own.

        To cover that too would hang a program that a test lets break NCCL's order.
        """
        self.parts = parts
        for part in parts:
            part.launch = self.launch
            if not self.is_message:
                pending.put_on_stream(part, self.launch)

    def _hold_memory(self, backings: list[storages.Backing], flat_bytes: int) -> None:
        """Keep the tensors' memory until the wait, as torch does, or use ``record_stream``."""
        if flat_bytes and self.rules is not None and not machine.model.counts_only_tensors:
            flat = storages.Backing(
                backings[0].usage, callers.user_site(), ((flat_bytes,), (1,), 0, torch.uint8)
            )
            flat.allocate(flat_bytes, "empty")
            backings.append(flat)
        for backing in backings:
            backing.label(COMMUNICATION, in_place_of=(ACTIVATIONS, OTHER))
            if self.is_async and (self.is_message or self.rules is None):
                backing.record_stream(self.communicator)
        if self.is_async and self.rules is not None and not self.is_message:
            self._held = backings

    def order(self, has_timeout: bool = False) -> None:
        """Do to the streams and the host what a wait does."""
        if any(each.is_aborted for each in self.parts):
            pending.finish([each for each in self.parts if each.is_failing])
            raise dist.DistBackendError(
                f"NCCL communicator was aborted before this call had ended. Awaited at {where()}."
            )
        self.expect()
        if (launch := self.launch) is None or machine.host is None:  # it is the harness's own
            pending.finish([each for each in self.parts if not (launch and each.is_buffered)])
            return
        if (confirm := self.first_meeting) is not None:
            self.first_meeting = None
            pending.finish(self.parts)
            confirm()
        current = machine.current_stream(launch.stream.device_index)
        if current is not launch.stream:
            machine.wait(current, Event(launch.end()))
        if self.rules is None:  # gloo has had the inputs on the host
            machine.wait_on_host(Event(launch.seen))
        elif launch.name == "barrier":
            machine.announce_sync("barrier", is_for_stream=False)
            machine.wait_on_host(Event(current.clock()))
        elif self.rules.wait_blocks_host(is_async=self.is_async, has_timeout=has_timeout):
            machine.wait_on_host(Event(launch.end()))
        machine.observers.tell("awaited", self)
        self._held = ()
        for part in self.parts:
            pending.go_past(part)

    def expect(self) -> None:
        for part in self.parts if self.is_message else ():
            part.expect()


class _Caller(threading.local):
    launched: list[tuple[dist.Work, Call]] | None = None  # if its waits can be seen


_caller = _Caller()
_compressing = weakref.WeakSet[Any]()  # DDP's reducers that have the fp16 hook of its C++
calls = weakref.WeakKeyDictionary[dist.Work, Call]()


def is_called_unseen() -> bool:
    """Whether C++ makes the call, and will wait for it out of our sight."""
    return _caller.launched is None


@contextlib.contextmanager
def collecting() -> Iterator[list[tuple[dist.Work, Call]]]:
    """Collect the block's calls, whose waits we will see. That keeps each work one object."""
    launched: list[tuple[dist.Work, Call]] = []
    before, _caller.launched = _caller.launched, launched
    try:
        yield launched
    finally:
        _caller.launched = before


def follow(work: dist.Work, call: Call) -> None:
    calls[work] = call
    if not call.is_async:
        call.order()
    if _caller.launched is not None:
        _caller.launched.append((work, call))
    elif (
        call.is_async and call.parts and _compressing and _is_half(work)
    ):  # its callback is about to run, unseen
        call.order()
    elif call.is_async:
        futures.wait_as_cpp_does(call.order)


def _is_half(work: dist.Work) -> bool:
    return any(each.dtype is torch.float16 for each in gloo_future(work).value())


def host_view(tensor: Tensor) -> Tensor:
    """Return a host view that notes its device, since gloo's work may outlive the tensor."""
    host = storages.host_view(tensor)
    vars(host.untyped_storage())["result_device"] = tensor.device
    return host


def _on_device(host: Tensor) -> Tensor:
    device = None if host.is_sparse else getattr(host.untyped_storage(), "result_device", None)
    return host if device is None else storages.to_device(host, device)


def _stack(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Stack the outputs as a part of their call, which may still be pending."""
    with machine.acting_as(None):
        stack = outputs[0].new_empty((len(outputs), *outputs[0].shape))
    target, *rows = map(storages.pending_host_view, (stack, *outputs))
    touches = [t for each in (stack, *outputs) for t in storages.touches_of(each, each is stack)]
    copy, join = map(host_ops.for_host_views, ("copy_", "stack"))
    launch = machine.launch(machine.current_stream(stack.device.index), "stack", (), ticks=0)
    recording.run_kernel(launch, touches, lambda: copy(target, join(rows)))
    return [stack]


def _wait(_: Any, work: dist.Work, timeout: datetime.timedelta = NO_TIMEOUT) -> bool:
    if (call := calls.get(work)) is None:
        return wait_on_gloo(work, timeout)
    if not (call.is_async or timeout):  # which NCCL gives no work. Its launch has ordered all.
        return True
    if call.rules is None:
        with machine.acting_as(None):  # it may wait for futures, which is no wait of the program's
            wait_on_gloo(work, timeout)
    for part in call.parts if timeout else ():
        if not (part.is_buffered or part.wait_for_peers(seconds := timeout.total_seconds())):
            words = watchdog.timeout_words(part, seconds)
            part.fail(dist.DistBackendError(f"{words} Awaited at {where()}."))
            part.block()
    call.order(bool(timeout))
    return True


def _is_completed(original: Any, work: dist.Work) -> bool:
    if (call := calls.get(work)) is None:
        return bool(original(work))
    done = call.promise.work
    if call.rules and machine.host is not None:
        captures.refuse_host_wait(done)
        if not call.poll.ask(done):
            return False
    call.expect()
    if not (original(work) and all(each.is_buffered or each.wait(0) for each in call.parts)):
        return False
    if not any(each.is_failing for each in call.parts):  # or else its wait raises the error
        machine.wait_on_host(Event(done))
    return True


def _result(original: Any, work: dist.Work) -> Any:
    if (call := calls.get(work)) is None:
        return original(work)
    if call.rules is None:
        return map_tensors(_on_device, original(work))
    return _stack(call.stacked) if call.stacked else gloo_future(work).value()


def _get_future(original: Any, work: dist.Work) -> Any:
    if (call := calls.get(work)) is None:
        return original(work)
    future = original(work)  # which on NCCL is complete, though its call has yet to run
    if call.rules is None:
        future = future.then(lambda done: map_tensors(_on_device, done.value()))
    elif call.stacked:
        future = original(transfers.finished(_stack(call.stacked)))
    call.expect()
    futures.promises[future] = call.promise
    return future


def leave_to_functional_wait(value: Any, launched: list[tuple[dist.Work, Call]]) -> None:
    """Note the calls on the tensors of ``value``, which is all that such a wait knows."""
    for notes in futures.notes_in(value):
        notes["awaited"] = [*notes.get("awaited", ()), *(call for _, call in launched)]


def _functional(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with collecting() as launched:
        result = kernel(*args, **kwargs)
    leave_to_functional_wait(result, launched)
    return result


def _functional_wait(wait: Callable[[Any], Any], awaited: Tensor | list[Tensor]) -> Any:
    with machine.acting_as(None):
        result = wait(awaited)
    for notes in futures.notes_in(awaited):
        for call in notes.get("awaited", ()):
            call.order()
        if machine.host is not None:
            notes.pop("awaited", None)
        if (failure := notes.pop("failure", None)) is not None:
            raise RuntimeError(failure)
    machine.raise_late_error()
    return result


def _let_go() -> None:
    """Release what calls hold that nothing has waited for, as NCCL does once they have ended."""
    for call in tuple(calls.values()):
        call._held = ()


def install() -> None:
    machine.observers.add(types.SimpleNamespace(settled=_let_go))
    for method in (_wait, _is_completed, _result, _get_future):
        wrap(dist.Work, method.__name__.lstrip("_"))(method)
    for name in ("synchronize", "block_current_stream"):  # which on NCCL do what a wait does

        @wrap(dist.Work, name)
        def order_stream(original: Any, work: dist.Work) -> None:
            work.wait()

    for name in op_names("_c10d_functional"):
        if name in functional_waits():
            register(name, "PrivateUse1", functools.partial(_functional_wait, native(name)))
        elif has_kernel(name, "CompositeExplicitAutograd") and "::_" not in name:
            register(name, "PrivateUse1", functools.partial(_functional, native(name)))

    @wrap(dist, "_register_builtin_comm_hook")
    def register_hook(original: Any, reducer: Any, kind: Any) -> None:
        original(reducer, kind)
        if kind.name == "FP16_COMPRESS":
            _compressing.add(reducer)

    @wrap(dist.Reducer, "_run_allreduce_hook")
    def reduce_bucket(original: Any, reducer: Any, bucket: Any) -> Any:
        """Follow DDP's own hooks, which get their future from C++."""
        with collecting() as launched:
            future = original(reducer, bucket)
        if launched:
            futures.promises[future] = launched[-1][1].promise
        return future
