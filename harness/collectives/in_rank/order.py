"""Logging each NCCL launch with the earlier ones that it must wait for, as the rank issues it."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from harness import backends, devices
from harness._compat import autograd, groups
from harness._compat.dispatcher import BELOW_BACKEND_SELECT, functional_batches, op_named, register
from harness.collectives import launches
from harness.collectives.calls import SEND, stable_hash
from harness.collectives.in_rank import nccl
from harness.collectives.in_rank.tracker import PostedCall, PreparedCall, Tracker
from harness.collectives.launches import Communicator, Kind, Launch, Part

Clock = dict[int, int]  # by queue: how many of its launches have ended by then
StreamOf = Callable[[int], object] | None  # a quicker way than torch's to a device's current stream


class _Group:
    """The communicators of one group that NCCL has made. It must not hold the group."""

    def __init__(self, name: int, rules: nccl.OrderRules) -> None:
        self.name = name
        self.rules = rules
        self.made: set[Communicator] = set()


class Route:
    """Where NCCL runs a call, cached because a loop repeats its calls."""

    def __init__(
        self, group: _Group, device: torch.device, is_simulated: bool, stream_of: StreamOf
    ) -> None:
        self.group = group
        self.device_index = device.index
        self.is_simulated = is_simulated
        stream_of = stream_of or torch.get_device_module(device.type).current_stream
        self.current_stream = functools.partial(stream_of, device.index)


class _Thread:
    """What one thread has waited for.

    Two threads' launches are ordered only by a communicator that they share, in which they queue
    as they came. A future's callbacks come later here than on NCCL, so theirs queue apart.
    """

    def __init__(self, number: int, runs_callbacks: bool) -> None:
        self.number = number
        self.runs_callbacks = runs_callbacks
        self.host: Clock = {}
        self.issued: dict[_Queue, int] = {}  # the place of its latest launch in each
        self.streams: dict[object, Clock] = collections.defaultdict(dict)
        self.events = weakref.WeakKeyDictionary[object, Clock]()


class _Queue:
    def __init__(self, number: int, route: Route) -> None:
        self.number = number
        self.group = route.group
        self.device_index = route.device_index
        self.count = 0
        self.logged: Clock = {}  # what its launches are already ordered after


class _FunctionalBatch(threading.local):
    posted_calls: list[PostedCall] | None = None


class IssuedLaunch(NamedTuple):
    """A launch that is in the log."""

    route: Route
    launch: Launch
    place: int  # in its queue, from 1
    is_barrier: bool
    is_async: bool
    making: Launch | None  # of its communicator, if this was the first use


class Order:
    """Lives in a rank. It sees the waits for works, and as a ``WaitObserver`` all others."""

    def __init__(self, tracker: Tracker, stream_of: StreamOf = None) -> None:
        self._stream_of = stream_of
        self._tracker = tracker
        self._groups = weakref.WeakKeyDictionary[dist.ProcessGroup, _Group]()
        self._unwatched = weakref.WeakSet[dist.ProcessGroup]()
        self._threads: dict[object, _Thread] = {}
        self._queues: dict[object, _Queue] = {}
        self._counts = collections.Counter[object]()  # of the calls in each direction
        self._lock = threading.RLock()
        self._batch = _FunctionalBatch()
        for name in functional_batches():
            kernel = functools.partial(self._functional_batch, op_named(name))
            register(name, "BackendSelect", kernel, with_keys=True)

    def begin_epoch(self) -> None:
        """Call it before the tracker's."""
        self._threads, self._queues = {}, {}
        self._counts.clear()
        if self._tracker.options and not self._tracker.is_on:
            # With the checks off, communicators may have been made unseen.
            self._unwatched.update(groups.alive())
            self._groups.clear()

    def route(
        self, prepared: PreparedCall, group: dist.ProcessGroup, device: torch.device
    ) -> Route | None:
        """Find where NCCL runs the call.

        None unless it does, and the call involves another rank.
        """
        backend = groups.backend_for(group, device)
        if backend is None or not (prepared.peers and backends.named(backend.name()).keeps_order):
            return None
        if group not in self._groups:
            rules = nccl.OrderRules.of(group, device)
            if group in self._unwatched:
                rules = rules._replace(is_lazy=False)
            self._groups[group] = _Group(
                stable_hash((prepared.group_name, prepared.call.ranks)), rules
            )
        is_simulated = devices.current().traits(backend.name()).is_simulated
        return Route(self._groups[group], device, is_simulated, self._stream_of)

    def issue(self, posted_calls: Sequence[PostedCall], kind: Kind) -> IssuedLaunch | None:
        """Log a launch. Call it before the launch itself, which on a GPU may not return."""
        if self._batch.posted_calls is not None:
            self._batch.posted_calls += posted_calls
            return None
        posted_calls = [posted for posted in posted_calls if posted.route is not None]
        if not posted_calls or (route := posted_calls[0].route) is None:
            return None
        group, first = route.group, posted_calls[0].prepared
        communicator: Communicator = (group.name,)
        is_message = first.call.is_point_to_point
        if group.rules.uses_pair(is_message=is_message, is_batched=kind is not Kind.SINGLE):
            communicator += tuple(sorted((self._tracker.rank, *first.peers)))
        stream = route.current_stream()
        with self._lock:
            thread = self._this_thread(group)
            making = None
            if (group.rules.is_lazy or len(communicator) > 1) and communicator not in group.made:
                making = self._make(thread, route, communicator, first)
            queue = self._queue((thread.runs_callbacks, group, communicator), route)
            thread.issued[queue] = queue.count + 1
            parts = tuple([self._part(communicator, posted.prepared) for posted in posted_calls])
            clocks = thread.host, thread.streams[_key(stream)]
            launch = self._log(kind, thread, queue, communicator, clocks, parts, route)
            is_async = any(posted.is_async for posted in posted_calls)
            return IssuedLaunch(
                route, launch, queue.count, first.call.name == "barrier", is_async, making
            )

    def withdraw(self, issued: IssuedLaunch | None) -> None:
        """Take back a launch that the backend has refused."""
        if issued is None:
            return
        with self._lock:
            if issued.making is not None:
                issued.route.group.made.discard(issued.launch.communicator)
            for launch in filter(None, (issued.launch, issued.making)):
                for part in launch.parts:
                    self._counts[part.meeting[:-1]] -= 1
                withdrawal = launch._replace(kind=int(Kind.WITHDRAWAL))
                self._tracker.log(launches.encode(withdrawal))

    def note_wait(self, issued: IssuedLaunch | None, has_timeout: bool = False) -> None:
        """A wait orders the current stream. Only some make the host wait too."""
        if issued is None:
            return
        route, queue = issued.route, issued.launch.queue
        stream = route.current_stream()
        with self._lock:
            thread = self._this_thread(route.group)
            clock = thread.streams[_key(stream)]
            _advance(clock, {queue: issued.place})
            if issued.is_barrier:
                _advance(thread.host, clock)
            elif route.group.rules.wait_blocks_host(
                is_async=issued.is_async, has_timeout=has_timeout
            ):
                _advance(thread.host, {queue: issued.place})

    def event_recorded(self, event: object, stream: Any) -> None:
        if thread := self._waiting_thread():
            thread.events[event] = dict(thread.streams[_key(stream)])

    def stream_waited(self, stream: Any, event: object) -> None:
        if thread := self._waiting_thread():
            _advance(thread.streams[_key(stream)], thread.events.get(event, {}))

    def host_waiting(self, event: object) -> None:
        if thread := self._waiting_thread():
            _advance(thread.host, thread.events.get(event, {}))

    def device_synchronizing(self, index: int) -> None:
        if thread := self._waiting_thread():
            issued = thread.issued.items()
            _advance(thread.host, {q.number: at for q, at in issued if q.device_index == index})

    def group_destroying(self, group: dist.ProcessGroup) -> None:
        if thread := self._waiting_thread():
            destroyed, issued = self._groups.get(group), thread.issued.items()
            _advance(thread.host, {q.number: at for q, at in issued if q.group is destroyed})

    def _functional_batch(self, op: Any, keys: Any, /, *args: Any) -> Any:
        """C++ starts and ends this batch unseen."""
        __tracebackhide__ = True
        posted_calls: list[PostedCall] = []
        self._batch.posted_calls = posted_calls
        try:
            result = op.redispatch(keys & BELOW_BACKEND_SELECT, *args)
        finally:
            self._batch.posted_calls = None
        self.issue(posted_calls, Kind.BATCH)
        return result

    def _waiting_thread(self) -> _Thread | None:
        """None if the wait orders no launch, or is the harness's own."""
        thread = self._threads.get(threading.current_thread()) if self._threads else None
        return None if thread is None or autograd.is_unobserved() else thread

    def _this_thread(self, group: _Group) -> _Thread:
        main = threading.main_thread()
        key: object = (current := threading.current_thread())
        if current.name.startswith("Dummy-"):  # as Python names one that C++ has started
            # Backward runs while its caller waits. A future's callback may run at any time.
            has_one_caller = not any(
                isinstance(other, threading.Thread) and other is not main for other in self._threads
            )
            key = main if autograd.is_in_backward() and has_one_caller else group
        if key not in self._threads:
            self._threads[key] = _Thread(len(self._threads), runs_callbacks=key is group)
        return self._threads[key]

    def _queue(self, key: object, route: Route) -> _Queue:
        if key not in self._queues:
            self._queues[key] = _Queue(len(self._queues), route)
        return self._queues[key]

    def _make(
        self, thread: _Thread, route: Route, communicator: Communicator, first: PreparedCall
    ) -> Launch:
        """The host stays in the call until all members have come to make the communicator."""
        route.group.made.add(communicator)
        is_pair = len(communicator) > 1
        size = 2 if is_pair else len(first.call.running(first.call.ranks))
        part = Part(self._next_meeting((communicator, "make")), size, False, first.pickled)
        queue = self._queue(thread, route)
        kind = Kind.MAKE_PAIR if is_pair else Kind.MAKE_GROUP
        launch = self._log(kind, thread, queue, communicator, [thread.host], (part,), route)
        thread.host[queue.number] = queue.count
        return launch

    def _part(self, communicator: Communicator, prepared: PreparedCall) -> Part:
        ends: tuple[int, ...] = ()
        if prepared.call.is_point_to_point:
            ends = self._tracker.rank, *prepared.peers
            ends = ends if prepared.call.name == SEND else ends[::-1]
        meeting = self._next_meeting((communicator, ends))
        return Part(meeting, len(prepared.peers) + 1, not ends, prepared.pickled)

    def _next_meeting(self, direction: tuple[object, ...]) -> tuple[object, ...]:
        self._counts[direction] += 1
        return *direction, self._counts[direction]

    def _log(
        self,
        kind: Kind,
        thread: _Thread,
        queue: _Queue,
        communicator: Communicator,
        clocks: Sequence[Clock],
        parts: tuple[Part, ...],
        route: Route,
    ) -> Launch:
        news: Clock = {}
        for clock in clocks:
            for other, count in clock.items():
                if other != queue.number and count > queue.logged.get(other, 0):
                    news[other] = queue.logged[other] = count
        queue.count += 1
        place = thread.number, queue.number, communicator
        launch = Launch(int(kind), *place, tuple(news.items()), parts, route.is_simulated)
        self._tracker.log(launches.encode(launch))
        return launch


def _key(stream: Any) -> object:
    """Equal for torch's object for a stream and the simulator's. A CPU's stream has no id."""
    return (stream.device_index, stream.stream_id) if hasattr(stream, "stream_id") else stream


def _advance(clock: Clock, other: Clock) -> None:
    for queue, count in other.items():
        clock[queue] = max(count, clock.get(queue, 0))
