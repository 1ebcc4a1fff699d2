"""Collectives in the model: the stream that each runs on, and what waiting for one orders."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from harness._compat.dispatcher import functional_waits, has_kernel, native, op_names, register
from harness._util.patching import wrap
from harness.collectives.in_rank import nccl
from harness.sim import communicators, machine, memory, works
from harness.sim.operations import MESSAGES, Operation, leaves
from harness.sim.races import findings, frees, polling, threads, tracking
from harness.sim.races.buffers import Buffer
from harness.sim.races.clocks import NOTHING, Clock, Op, Timeline

# The names by which a program knows c10d's ops, where dropping underscores does not give them.
_NAMES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce_coalesced",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather_into_tensor",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor",
    "_reduce_scatter_base_": "reduce_scatter_tensor",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all_single",
}
_METHODS = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv")


class Request(NamedTuple):
    """A call that has yet to be launched."""

    name: str
    touches: list[tracking.Touch]
    is_async: bool
    peer: int | None  # of a message
    copied: list[tracking.Touch]  # by torch, after NCCL's kernel


class Flight:
    """A call, or a batch of them, that has been launched."""

    def __init__(self, op: Op, buffers: list[Buffer], *, is_message: bool, is_nccl: bool) -> None:
        self.op = op
        self.buffers = buffers
        self.is_message = is_message
        self.is_nccl = is_nccl
        self.poll = polling.Poll()

    def wait(self, *, blocks_host: bool = False) -> None:
        op = self.op
        if tracking.current_host() is None:
            return
        current = tracking.here.thread.timeline(op.timeline.device)
        if current is not op.timeline:
            tracking.wait(current, op.end())
        if not self.is_nccl:  # gloo has had the inputs on the host
            tracking.wait_on_host(op.seen)
        elif op.name == "barrier":
            tracking.wait_on_host(current.record())
        elif blocks_host:
            tracking.wait_on_host(op.end())
        for buffer in self.buffers:
            if buffer.holders:
                frees.let_go(buffer, op)


class _Group:
    """The streams of one group. They also stand for the order of its communicators' calls."""

    def __init__(self, name: str, blocks_in_wait: bool) -> None:
        self.name = name
        self.last_kernels: dict[Timeline, Clock] = {}  # the end of each communicator's latest call
        self.last_issues: dict[Timeline, threads.Issue] = {}
        self.timelines: dict[tuple[int, int | None], Timeline] = {}  # by device, and pair's peer
        self.batch: list[tuple[Request, int]] = []
        self.blocks_in_wait = blocks_in_wait

    def timeline(self, index: int, peer: int | None) -> Timeline:
        if (index, peer) not in self.timelines:
            pair = "" if peer is None else f" for messages with its rank {peer}"
            self.timelines[index, peer] = Timeline(f"the stream of {self.name}{pair}", index)
        return self.timelines[index, peer]


class _Caller(threading.local):
    flights: list[Flight] | None = None  # if it can be seen to wait for what it launches


_caller = _Caller()
_groups = weakref.WeakKeyDictionary[object, _Group]()  # by communicator, or by a group of gloo's
flights = weakref.WeakKeyDictionary[dist.Work, Flight]()
before_launching: list[Callable[[Collection[Timeline]], None]] = []  # given the group's streams
_blocking = weakref.WeakSet[Flight]()


def flight_of(work: dist.Work) -> Flight | None:
    """The collective checks ask a work for its future before its launch has returned."""
    return _caller.flights[-1] if _caller.flights else flights.get(work)


def request_for(call: Operation) -> Request | None:
    """Call it while ``call`` still has the program's tensors."""
    if tracking.current_host() is None:
        return None
    name, (read, written) = call.name, call.read_and_written()
    reads = [touch for tensor in read for touch in memory.touches_of(tensor, False)]
    writes = [touch for tensor in written for touch in memory.touches_of(tensor, True)]
    # torch gathers an even list into one buffer, and then copies from that on its own stream.
    is_staged = name == "allgather_" and len({tensor.shape for tensor in written}) == 1
    touches, copied = (reads, writes) if is_staged else (reads + writes, [])
    peer = call.peer if name in MESSAGES else None
    return Request(_NAMES.get(name, name.strip("_")), touches, call.is_async, peer, copied)


def launched(request: Request, call: Operation, communicator: Any, device: torch.device) -> None:
    """``communicator`` is None in a group of gloo's."""
    if (group := _groups.get(communicator or call.group)) is None:
        is_default = call.group is dist.group.WORLD
        name = "the default group" if is_default else f"group {call.group.group_name!r}"
        blocks = communicator is not None and nccl.blocks_in_wait(call.group, device)
        group = _groups[communicator or call.group] = _Group(name, blocks)
    if communicator is None:
        if request.name != "barrier":  # in which gloo leaves the GPU alone, whatever its device
            requests = [request._replace(is_async=True)]
            _launch(group, requests, machine.index_of(device), None, is_nccl=False)
    elif communicator.batch is not None:
        if len(communicator.batch) == 1:  # what is left is of a batch that failed
            group.batch.clear()
        group.batch.append((request, machine.index_of(device)))
    else:
        if request.name == "barrier":
            device = communicator.membership.device or device
        has_pair = request.peer is not None and nccl.communicators_of(call.group, device)[1]
        peer = request.peer if has_pair else None
        _launch(group, [request], machine.index_of(device), peer, is_nccl=True)


def _end_batch(original: Any, owner: dist.ProcessGroup, device: torch.device) -> Any:
    __tracebackhide__ = True
    with tracking.acting_as(None):
        work = original(owner, device)
    if (group := _groups.get(communicators.of(owner) or owner)) is not None and group.batch:
        batch, group.batch = group.batch, []
        _launch(group, [request for request, _ in batch], batch[0][1], None, is_nccl=True)
    return work


def _shut_down(original: Any, owner: dist.ProcessGroup) -> None:
    """Destroying a group waits for its calls."""
    __tracebackhide__ = True
    original(owner)
    if (group := _groups.get(communicators.of(owner) or owner)) is not None:
        for timeline in group.timelines.values():
            tracking.wait_on_host(timeline.record())


def _launch(
    group: _Group, requests: list[Request], index: int, peer: int | None, *, is_nccl: bool
) -> None:
    if (host := tracking.current_host()) is None:
        return
    own, current = group.timeline(index, peer), tracking.here.thread.timeline(index)
    is_async = any(request.is_async for request in requests)
    is_message = any(request.peer is not None for request in requests)
    name = "batch_isend_irecv" if is_message and len(requests) > 1 else requests[0].name
    touches = [touch for request in requests for touch in request.touches]
    copied = [touch for request in requests for touch in request.copied]
    if is_nccl:
        threads.note_issue(group.last_issues, own, name)
    runner = own if is_async else current
    tracking.wait(runner, current.record() if is_async else group.last_kernels.get(own, NOTHING))
    op = tracking.launch_on(runner, host, name, touches)
    group.last_kernels[own] = kernel_end = op.end()
    if copied:
        op = tracking.launch_on(runner, host, name, copied)
    buffers = list({id(owner): owner.buffer for owner, _, _ in touches + copied}.values())
    if not is_async:
        own.wait(kernel_end)
    elif is_message or not is_nccl:
        for buffer in buffers:
            buffer.record_stream(own)
    else:
        for buffer in buffers:
            buffer.hold(op)
    flight = Flight(op, buffers, is_message=is_message, is_nccl=is_nccl)
    if not is_async:  # NCCL returns no work then, so no wait of one can block the host
        flight.wait()
    elif group.blocks_in_wait:
        _blocking.add(flight)
    if _caller.flights is not None:
        _caller.flights.append(flight)
    elif is_async:
        wait_as_torch_does(flight.wait)


def wait_as_torch_does(wait: Callable[[], None]) -> None:
    """For a wait that C++ makes unseen: DDP's at the end of backward, and any other at once."""
    node = torch._C._current_autograd_node()
    if node is not None and not node.next_functions:
        torch.autograd.Variable._execution_engine.queue_callback(wait)
    else:
        wait()


@contextlib.contextmanager
def collecting() -> Iterator[list[Flight]]:
    collected: list[Flight] = []
    before, _caller.flights = _caller.flights, collected
    try:
        yield collected
    finally:
        _caller.flights = before


def _method(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only here is the work the Python object that the program will hold."""
    __tracebackhide__ = True
    if not tracking.is_on:
        return original(*args, **kwargs)
    if (group := _groups.get(communicators.of(args[0]) or args[0])) is not None:
        for prepare in before_launching:
            prepare(group.timelines.values())
    with collecting() as collected:
        work = original(*args, **kwargs)
    if collected and isinstance(work, dist.Work):
        flights[work] = collected[-1]
        if torch._C._distributed_c10d._allow_inflight_collective_as_graph_input():
            for buffer in collected[-1].buffers:
                buffer.awaited += (collected[-1],)
    # The collective checks would take an error from the end of a batch for a refusal to launch it.
    if collected and findings.due and original.__name__ != "_end_coalescing":
        if isinstance(work, dist.Work) and not collected[-1].is_message:
            work.wait()  # the peers go through with it, and the program never gets the work
        tracking.raise_due()
    return work


def _functional(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    with collecting() as collected:
        result = kernel(*args, **kwargs)
    if collected:
        for buffer in buffers_in(result):
            buffer.awaited += tuple(collected)
    return result


def buffers_in(value: Any) -> list[Buffer]:
    return [
        tracking.buffer_of(owner, tensor.device.index)
        for tensor in leaves(value)
        if tensor.device.type == machine.TYPE
        for owner, _, _ in memory.touches_of(tensor, False)
    ]


def _waited_functionally(awaited: Any) -> None:
    __tracebackhide__ = True
    if tracking.current_host() is not None:
        for buffer in buffers_in(awaited):
            waited, buffer.awaited = buffer.awaited, ()
            for flight in waited:
                flight.wait(blocks_host=flight in _blocking)
        tracking.raise_due()


def install() -> None:
    works.functional_observers.append(_waited_functionally)
    wrap(dist.ProcessGroup, "_end_coalescing")(_end_batch)
    wrap(dist.ProcessGroup, "shutdown")(_shut_down)
    for name in dir(dist.ProcessGroup):
        if name.startswith(_METHODS) or name in ("barrier", "_end_coalescing"):
            wrap(dist.ProcessGroup, name)(_method)
    for name in set(op_names("_c10d_functional")) - set(functional_waits()):
        if has_kernel(name, "CompositeExplicitAutograd") and "::_" not in name:
            register(name, "PrivateUse1", functools.partial(_functional, native(name)))

    @wrap(dist.Work, "wait")
    def wait(original: Any, work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with tracking.acting_as(None):  # it may wait for futures, which is no wait of the program's
            result = original(work, *args, **kwargs)
        if (flight := flights.get(work)) is not None:
            has_timeout = any((*args, *kwargs.values()))
            flight.wait(blocks_host=has_timeout or flight in _blocking)
        return result

    @wrap(dist.Work, "is_completed")
    def is_completed(original: Any, work: dist.Work) -> Any:
        flight = flights.get(work)
        if flight is not None and flight.is_nccl and not flight.poll.may_end(flight.op.end()):
            return False
        if (is_done := original(work)) and flight is not None:
            tracking.wait_on_host(flight.op.end())
        return is_done
