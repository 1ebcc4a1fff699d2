"""The machine as one process sees it: its devices, its threads, and who waits for whom."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from harness import devices, gpu_models
from harness._util.callers import user_site, where
from harness.sim.machine import captures
from harness.sim.machine.clocks import Clock, Event, Host, Launch, Poll, Stream, join, lock
from harness.sim.machine.device import Device
from harness.sim.machine.driver import Driver
from harness.sim.machine.observers import Observers, Touch
from harness.sim.machine.pending import pending
from harness.sim.machine.syncs import SyncDebugMode

CPU = torch.device("cpu")
Streams = Mapping[int, Stream]
"""The current stream of each device that is not on its default one. It is never changed."""


class Thread:
    """What is current in one thread. As on CUDA, it starts on device 0 and the default streams."""

    __slots__ = ("follow", "host", "index", "streams")

    def __init__(self, host: Host | None) -> None:
        self.host = host  # None while it runs the harness's own work, which orders nothing
        self.index = 0
        self.streams: Streams = {}
        self.follow: Callable[[], None] | None = None  # may change both, before either is read


class _Here(threading.local):
    def __init__(self, first_threads: set[int | None]) -> None:
        # A later thread gets its host as it starts. gloo's never do: they run only callbacks.
        self.thread = Thread(Host() if threading.get_ident() in first_threads else None)


class _Devices(dict[int, Device]):
    def __missing__(self, index: int) -> Device:
        return self.setdefault(index, Device(index))


class Machine:
    """There is one in a process."""

    def __init__(self) -> None:
        self.model = gpu_models.DEFAULT  # of all its GPUs
        self.runs_inductor: bool | None = None  # by default, only under shapes_only
        self.has_unfused_code = False  # whether a graph that was meant for Inductor runs op by op
        self.driver = Driver()
        self.devices = _Devices()
        self.observers = Observers()
        self.sync_debug_mode = SyncDebugMode()
        self.late_errors: list[Callable[[], None]] = []
        """Each raises an error of earlier work. As on a GPU, the next op or wait calls it."""
        self.here = _Here({thread.ident for thread in threading.enumerate()})
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]

    # Devices

    def current_index(self) -> int:
        if (thread := self.here.thread).follow is not None:
            thread.follow()
        return thread.index

    def exchange_index(self, index: int) -> int:
        """Make ``index`` current, unless it is negative, and return the index that was."""
        before = self.current_index()
        if index >= 0:
            self.driver.refuse_if_forked()
            self.here.thread.index = self.index_of(index)
        return before

    @contextlib.contextmanager
    def using(self, index: int) -> Iterator[None]:
        """Make ``index`` current for the block. A negative one leaves the device as it is."""
        before = self.exchange_index(index)
        try:
            yield
        finally:
            self.here.thread.index = before

    def index_of(self, device: Any = None) -> int:
        """The index that an argument of a ``torch.cuda`` function stands for."""
        if self.driver.awaits_init:
            torch.cuda.init()
        if isinstance(device, str | torch.device):
            if (parsed := torch.device(device)).type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = parsed.index
        if device is None:
            return self.current_index()
        index = int(getattr(device, "idx", device))  # torch.cuda.device(1) also names a device
        self.slot_of(index)
        return index

    def slot_of(self, index: int) -> int:
        """The number that every process on any node has for this device, whichever it sees."""
        if not 0 <= index < (count := self.driver.start()):
            reason = f"The simcuda machine has one device for each rank, {count} in all"
            if self.driver.has_other_nodes:
                reason = f"This process sees {count} of its node's GPUs, so use LOCAL_RANK"
            elif devices.is_under_harness_sim():
                reason = f"--gpus and CUDA_VISIBLE_DEVICES give this process {count} in all"
            raise RuntimeError(
                f"invalid device ordinal: there is no cuda:{index}. {reason}. "
                f"Asked for at {where()}."
            )
        return self.driver.slots[index]

    def resolve(self, device: torch.device) -> torch.device:
        """Give ``cuda`` the current index. Other types of device stay as they are."""
        return (
            torch.device("cuda", self.index_of(device.index)) if device.type == "cuda" else device
        )

    # Streams and threads

    def current_stream(self, index: int) -> Stream:
        if (thread := self.here.thread).follow is not None:
            thread.follow()
        return thread.streams.get(index) or self.devices[index].default_stream

    def set_stream(self, stream: Stream) -> None:
        """Make the stream current, and its device too, as on CUDA."""
        self.exchange_index(index := stream.device_index)
        if self.current_stream(index) is not stream:
            thread = self.here.thread
            others = {at: each for at, each in thread.streams.items() if at != index}
            thread.streams = {**others, index: stream} if stream.stream_id else others

    @contextlib.contextmanager
    def using_stream(self, stream: Stream) -> Iterator[None]:
        before = self.current_stream(stream.device_index)
        with self.using(stream.device_index):
            self.set_stream(stream)
            try:
                yield
            finally:
                self.set_stream(before)

    @property
    def host(self) -> Host | None:
        """This thread's host clock, or None if the program has no part in what it does now."""
        return self.here.thread.host

    @contextlib.contextmanager
    def acting_as(self, host: Host | None) -> Iterator[None]:
        thread = self.here.thread
        before, thread.host = thread.host, host
        try:
            yield
        finally:
            thread.host = before

    # Work and waits

    def launch(
        self, stream: Stream, name: str, touches: Sequence[Touch], ticks: int = 1
    ) -> Launch | None:
        """Queue work on a stream. With no ``ticks`` it is only an allocation there."""
        if (host := self.here.thread.host) is None:
            return None
        launch = stream.launch(host, name, user_site(2), ticks)
        if ticks:
            for tell in self.observers.launched:
                tell(launch, touches)
        return launch

    def record(self, stream: Stream) -> Event:
        """Make an event that follows the stream's work and all that this thread waited for."""
        if (host := self.host) is None:
            return Event()
        event = Event(join(stream.clock(), host.clock))
        self.observers.tell("event_recorded", event, stream)
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        """Make the stream's later work come after the event."""
        if self.host is not None:
            if captures.captures:
                captures.note_stream_wait(stream, event.clock)
            stream.wait(event.clock)
            self.observers.tell("stream_waited", stream, event)

    def wait_on_host(self, event: Event) -> None:
        if (host := self.host) is not None:
            captures.refuse_host_wait(event.clock)
            self.observers.tell("host_waiting", event)
            pending.finish(pending.covered_by(event.clock))
            host.wait(event.clock)

    def query(self, poll: Poll, work: Clock) -> bool:
        """Tell whether the event has fired. True counts as a wait that proves no hang."""
        if self.host is None:
            return True
        captures.refuse_host_wait(work)
        if has_ended := poll.ask(work) and all(each.wait(0) for each in pending.covered_by(work)):
            self.wait_on_host(Event(work))
        return has_ended

    def synchronize(self, event: Event) -> None:
        """Make the host wait at the program's wish, and raise an error of earlier work."""
        self.wait_on_host(event)
        self.raise_late_error()

    def finish_awaited_work(self) -> None:
        """Wait for the calls that the program's streams wait for, and order nothing by that."""
        if pending.tasks:
            streams = [each for device in tuple(self.devices.values()) for each in device.streams()]
            work = functools.reduce(join, [s.clock() for s in streams if not s.is_collective])
            pending.finish(pending.covered_by(work, with_buffered=True))

    def announce_sync(self, op: str, *, is_for_stream: bool = True) -> None:
        """Say that the program is about to make the host wait for a device."""
        if self.host is not None:
            if is_for_stream:
                self.sync_debug_mode.check(op)
            self.observers.tell("syncing", op)

    def raise_late_error(self) -> None:
        if self.late_errors and self.host is not None:
            self.late_errors[0]()

    def settle(self) -> None:
        """Count all work so far as ended, in every thread."""
        with lock:
            for device in tuple(self.devices.values()):
                for stream in device.streams():
                    stream.settle()
        self.observers.tell("settled")


machine = Machine()
