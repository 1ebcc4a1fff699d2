"""torch's classes for streams and events, over the machine's.

The classes are related as torch's are: ``Stream`` and ``Event`` stand for those of ``torch.cuda``,
and derive from the stand-ins for ``torch.Stream`` and ``torch.Event``.
"""

import collections
import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from harness._util.callers import where
from harness.sim.machine import clocks, limits, machine
from harness.sim.machine.captures import captures
from harness.sim.machine.device import HIGHEST_PRIORITY, LOWEST_PRIORITY
from harness.sim.torch_api import stream_history

_NativeStream: Any = torch.Stream
_NativeEvent: Any = torch.Event
_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1.value


class _StandIn(type):
    """Makes a class that replaces one of torch's count torch's own instances as its own."""

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(vars(cls).get("_replaces", cls), subclass)


def _is_simulated(device: Any) -> bool:
    return device is None or torch.device(device).type == "cuda"


def _own(stream: Any) -> clocks.Stream:
    """The machine's stream that one of torch's stands for. None stands for the current one."""
    if stream is None:
        return machine.current_stream(machine.index_of())
    return machine.devices[stream.device_index].stream(stream.stream_id)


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
        machine.driver.refuse_if_forked()
        index = machine.index_of(device)
        stream_id = machine.devices[index].next_stream_id(priority)
        return cls(stream_id=stream_id, device_index=index, device_type=_DEVICE_TYPE)

    @property
    def native_handle(self) -> int:
        return _own(self).handle

    def query(self) -> bool:
        return machine.query((own := _own(self)).poll, own.clock())

    def synchronize(self) -> None:
        machine.announce_sync("Stream.synchronize")
        machine.synchronize(machine.record(_own(self)))

    def is_capturing(self) -> bool:
        return _own(self) in captures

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
        return LOWEST_PRIORITY, HIGHEST_PRIORITY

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
            raise limits.refusal(
                "A stream made outside torch", "CUDA driver", "Make it with torch.cuda.Stream()"
            )
        return super().__new__(
            cls, stream_id=stream_ptr & 0xFFFF, device_index=index, device_type=_DEVICE_TYPE
        )


class AcceleratorEvent(_NativeEvent, metaclass=_StandIn):  # type: ignore[misc]
    """``torch.Event``. It belongs to the device on which it is first recorded."""

    _replaces = _NativeEvent
    _is_timed = False
    _poll: clocks.Poll
    _recorded_on: torch.device | None = None
    _recorded_at: float | None = None
    _event = clocks.Event()  # of its latest record

    def __new__(cls, device: Any = None, *, enable_timing: bool = False, **flags: bool) -> Any:
        if not _is_simulated(device):
            return _NativeEvent(device, enable_timing=enable_timing, **flags)
        self = super().__new__(cls, "cuda", enable_timing=enable_timing, **flags)
        self._is_timed, self._poll = enable_timing, clocks.Poll()
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def device(self) -> torch.device | None:
        return self._recorded_on or torch.device("cuda")

    @property
    def event_id(self) -> int:
        return 0 if self._recorded_on is None else id(self)

    def record(self, stream: Any = None) -> None:
        device = torch.device("cuda", (own := _own(stream)).device_index)
        if self._recorded_on not in (None, device):
            raise RuntimeError(
                f"Event device {self._recorded_on} does not match recording stream's device "
                f"{device}. Make one event for each device. Recorded at {where()}."
            )
        self._recorded_on, self._recorded_at = device, time.perf_counter()
        self._event = machine.record(own)

    def wait(self, stream: Any = None) -> None:
        machine.wait(_own(stream), self._event)

    def synchronize(self) -> None:
        machine.announce_sync("Event.synchronize", is_for_stream=False)
        machine.synchronize(self._event)

    def query(self) -> bool:
        return machine.query(self._poll, self._event.clock)

    def elapsed_time(self, end_event: "AcceleratorEvent") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not all(clocks.has_finished(each._event.clock) for each in (self, end_event)):
            raise RuntimeError(
                "Both events must be completed before calculating elapsed time. Call "
                f"synchronize() on the later one first. Asked for at {where()}."
            )
        return (end_event._recorded_at - self._recorded_at) * 1000

    @classmethod
    def from_ipc_handle(cls, *args: Any) -> Any:
        raise limits.refusal(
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


_last_set: dict[clocks.Stream, Stream] = {}  # so that a program gets its own object back


@functools.cache
def with_id(stream_id: int, index: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=index, device_type=_DEVICE_TYPE)


def default_stream(device: Any = None) -> Stream:
    return with_id(0, machine.index_of(device))


def current_stream(device: Any = None) -> Stream:
    own = machine.current_stream(machine.index_of(device))
    return _last_set.get(own) or with_id(own.stream_id, own.device_index)


def set_stream(stream: AcceleratorStream | None) -> None:
    if stream is not None:
        machine.set_stream(own := _own(stream))
        stream_history.note(machine.here.thread.streams)
        if type(stream) is Stream:
            _last_set[own] = stream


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
