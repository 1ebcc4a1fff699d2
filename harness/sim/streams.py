"""Streams and events on sim. Every op has finished when it returns, so they order nothing."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch

from harness.sim import machine

_current = threading.local()


class Event:
    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._is_timed = enable_timing
        self._recorded_at: float | None = None

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000


class Stream(torch.Stream):
    """A ``torch.Stream``, so that ``record_stream`` takes it."""

    def __new__(cls, device: Any = None, priority: int = 0, **kwargs: Any) -> "Stream":
        kind = torch._C._autograd.DeviceType.PrivateUse1.value
        return super().__new__(
            cls, stream_id=0, device_index=machine.index_of(device), device_type=kind
        )

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority
        self._contexts: list[contextlib.AbstractContextManager[None]] = []

    def wait_event(self, event: object) -> None:
        pass

    def wait_stream(self, stream: object) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def __enter__(self) -> "Stream":
        self._contexts.append(stream(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *details: Any) -> None:
        self._contexts.pop().__exit__(*details)

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__


_defaults: dict[int, Stream] = {}


def default_stream(device: Any = None) -> Stream:
    index = machine.index_of(device)
    return _defaults.get(index) or _defaults.setdefault(index, Stream(index))


def current_stream(device: Any = None) -> Stream:
    chosen: Stream | None = vars(_current).get(str(machine.index_of(device)))
    return chosen or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        setattr(_current, str(stream.device_index), stream)


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    before = None if stream is None else current_stream(stream.device_index)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)
