"""Streams and events. Every op has finished when it returns, so they order only what races/ judges.

The classes are related as torch's are: ``Stream`` and ``Event`` stand for those of ``torch.cuda``,
and derive from the stand-ins for ``torch.Stream`` and ``torch.Event``.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from harness.collectives.in_rank import syncs
from harness.sim import machine, memory
from harness.sim.op_rules import asserts
from harness.sim.races import history, tracking
from harness.sim.races.clocks import NOTHING, Clock, Timeline, has_finished
from harness.sim.races.polling import Poll

_NativeStream: Any = torch.Stream
_NativeEvent: Any = torch.Event
_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1.value
_POOL_SIZE = 32  # torch hands out this many streams for each device and priority, in turn
_LOWEST_PRIORITY, _HIGHEST_PRIORITY = 0, -3
_turns: dict[tuple[int, int], Iterator[int]] = collections.defaultdict(itertools.count)
_polls: dict[Timeline, Poll] = collections.defaultdict(Poll)


class _StandIn(type):
    """Makes a class that replaces one of torch's count torch's own instances as its own."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(vars(cls).get("_replaces", cls), subclass)


def _is_simulated(device: Any) -> bool:
    return device is None or torch.device(device).type in (machine.TYPE, "cuda")


def _next_id(index: int, priority: int) -> int:
    """Laid out as torch's are: the place in the pool, then the priority, then a set bit."""
    level = -max(_HIGHEST_PRIORITY, min(priority, _LOWEST_PRIORITY))
    return (next(_turns[index, level]) % _POOL_SIZE) << 5 | (level + 1) << 1 | 1


def _timeline(stream: Any) -> Timeline:
    return tracking.timeline_of(stream.device_index, stream.stream_id)


def _query(poll: Poll, work: Clock) -> bool:
    if has_ended := poll.may_end(work):
        tracking.wait_on_host(work)
    return has_ended


class AcceleratorStream(_NativeStream, metaclass=_StandIn):  # type: ignore[misc]
    """``torch.Stream``, whose own constructor would always give stream 0 of device 0."""

    _replaces = _NativeStream
    _contexts: dict[int, list[contextlib.AbstractContextManager[None]]]  # by thread

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 3 and "stream_id" not in kwargs:
            return cls._from_pool(*args, **kwargs)
        self = super().__new__(cls, *args, **kwargs)
        self._contexts = collections.defaultdict(list)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _from_pool(cls, device: Any = None, priority: int = 0) -> Any:
        if cls is AcceleratorStream and not _is_simulated(device):
            return _NativeStream(device, priority=priority)
        machine.refuse_if_forked()
        index = machine.index_of(device)
        return cls(
            stream_id=_next_id(index, priority), device_index=index, device_type=_DEVICE_TYPE
        )

    @property
    def native_handle(self) -> int:
        """As on CUDA, 0 for a default stream and different for each other one."""
        return int(self.stream_id and (self.device_index + 1) << 16 | self.stream_id)

    def query(self) -> bool:
        return _query(_polls[timeline := _timeline(self)], timeline.record())

    def synchronize(self) -> None:
        __tracebackhide__ = True
        for listener in syncs.listeners:
            listener.stream_synchronized(self)
        tracking.synchronize(_timeline(self).record())
        asserts.check()

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Any = None) -> Any:
        if event is None:
            event = Event() if isinstance(self, Stream) else AcceleratorEvent()
        event.record(self)
        return event

    def __enter__(self) -> "AcceleratorStream":
        contexts = self._contexts[threading.get_ident()]
        contexts.append(stream(self))
        contexts[-1].__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        self._contexts[threading.get_ident()].pop().__exit__(*details)


class Stream(AcceleratorStream):
    """``torch.cuda.Stream``."""

    cuda_stream = AcceleratorStream.native_handle

    @property
    def priority(self) -> int:
        return int(self.stream_id and 1 - (self.stream_id >> 1 & 0xF))

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return _LOWEST_PRIORITY, _HIGHEST_PRIORITY

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.native_handle)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.native_handle:#x}>"


class ExternalStream(Stream):
    """``torch.cuda.ExternalStream``, for the ``cuda_stream`` of a simulated stream."""

    def __new__(cls, stream_ptr: int, device: Any = None) -> Any:
        index = machine.index_of(device)
        if stream_ptr and stream_ptr >> 16 != index + 1:
            raise machine.refusal(
                "A stream made outside torch", "CUDA driver", "Make it with torch.cuda.Stream()"
            )
        return super().__new__(
            cls, stream_id=stream_ptr & 0xFFFF, device_index=index, device_type=_DEVICE_TYPE
        )


class AcceleratorEvent(_NativeEvent, metaclass=_StandIn):  # type: ignore[misc]
    """``torch.Event``. It belongs to the device on which it is first recorded."""

    _replaces = _NativeEvent
    _is_timed = False
    _poll: Poll
    _recorded_on: torch.device | None = None
    _recorded_at: float | None = None
    _clock: Clock = NOTHING

    def __new__(cls, device: Any = None, *, enable_timing: bool = False, **flags: bool) -> Any:
        if not _is_simulated(device):
            return _NativeEvent(device, enable_timing=enable_timing, **flags)
        self = super().__new__(cls, machine.TYPE, enable_timing=enable_timing, **flags)
        self._is_timed, self._poll = enable_timing, Poll()
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def device(self) -> torch.device | None:
        return self._recorded_on or torch.device(machine.TYPE)

    @property
    def event_id(self) -> int:
        return 0 if self._recorded_on is None else id(self)

    def record(self, stream: Any = None) -> None:
        stream = current_stream() if stream is None else stream
        device = stream.device
        if self._recorded_on not in (None, device):
            raise RuntimeError(
                f"Event device {self._recorded_on} does not match recording stream's device "
                f"{device}. Make one event for each device. Recorded at {machine.where()}."
            )
        self._recorded_on, self._recorded_at = device, time.perf_counter()
        self._clock = tracking.record(_timeline(stream))
        for listener in syncs.listeners:
            listener.event_recorded(self, stream)

    def wait(self, stream: Any = None) -> None:
        stream = current_stream() if stream is None else stream
        for listener in syncs.listeners:
            listener.stream_waited(stream, self)
        tracking.wait(_timeline(stream), self._clock)

    def synchronize(self) -> None:
        __tracebackhide__ = True
        for listener in syncs.listeners:
            listener.event_synchronized(self)
        tracking.synchronize(self._clock)
        asserts.check()

    def query(self) -> bool:
        return _query(self._poll, self._clock)

    def elapsed_time(self, end_event: "AcceleratorEvent") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (has_finished(self._clock) and has_finished(end_event._clock)):
            raise RuntimeError(
                "Both events must be completed before calculating elapsed time. Call "
                f"synchronize() on the later one first. Asked for at {machine.where()}."
            )
        return (end_event._recorded_at - self._recorded_at) * 1000

    @classmethod
    def from_ipc_handle(cls, *args: Any) -> Any:
        raise machine.refusal(
            "Sharing an event between processes", "CUDA IPC", "Order the ranks with a collective"
        )

    ipc_handle = from_ipc_handle


class Event(AcceleratorEvent):
    """``torch.cuda.Event``."""

    cuda_event = AcceleratorEvent.event_id

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        return super().__new__(cls, enable_timing=bool(enable_timing))

    @property
    def device(self) -> torch.device | None:
        return self._recorded_on

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {hex(id(self)) if self._recorded_on else 'uninitialized'}>"


_last_set: dict[Timeline, Stream] = {}  # so that a program gets its own object back


@functools.cache
def with_id(stream_id: int, index: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=index, device_type=_DEVICE_TYPE)


def for_callback(index: int, turn: int) -> Stream:
    """From a pool of its own, so that a callback never orders the program's streams by chance."""
    return with_id((_POOL_SIZE + turn % _POOL_SIZE) << 5 | 0b11, index)


def default_stream(device: Any = None) -> Stream:
    return with_id(0, machine.index_of(device))


def current_stream(device: Any = None) -> Stream:
    """Each thread starts on the default stream of every device."""
    index = machine.index_of(device)
    timeline = tracking.here.thread.timeline(index)
    return _last_set.get(timeline) or with_id(timeline.stream_id, index)


def set_stream(stream: AcceleratorStream | None) -> None:
    """As on CUDA, this also makes the stream's device current."""
    if stream is not None:
        index, thread = stream.device_index, tracking.here.thread
        machine.exchange_index(index)
        if thread.timeline(index) is not (timeline := _timeline(stream)):
            others = {at: each for at, each in thread.streams.items() if at != index}
            thread.streams = {**others, index: timeline} if stream.stream_id else others
            history.note(thread.streams)
        if type(stream) is Stream:
            _last_set[timeline] = stream


def record_stream(tensor: torch.Tensor, stream: Any) -> None:
    if tracking.is_on:
        for owner, _, _ in memory.touches_of(tensor, False):
            tracking.buffer_of(owner, tensor.device.index).record_stream(_timeline(stream))


@contextlib.contextmanager
def stream(stream: AcceleratorStream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    before = current_stream(stream.device_index)
    with machine.using(stream.device_index):
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)


def install() -> None:
    vars(torch).update(Stream=AcceleratorStream, Event=AcceleratorEvent)
    for simulated in (Stream, ExternalStream, Event):
        name = simulated.__name__
        # A module that was imported before the simulator may hold torch's own class.
        getattr(torch.cuda, name).__new__ = _constructor(simulated)
        vars(torch.cuda)[name] = vars(torch.cuda.streams)[name] = simulated


def _constructor(simulated: type) -> Any:
    return staticmethod(lambda _, *args, **kwargs: simulated(*args, **kwargs))
