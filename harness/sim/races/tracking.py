"""The process's model of its GPUs: each thread's streams, what they run, and who waits for whom."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from harness._compat import autograd
from harness._util import callers
from harness.sim import machine
from harness.sim.races import findings, known, reports
from harness.sim.races.buffers import Access, Buffer
from harness.sim.races.clocks import NOTHING, Clock, Host, Op, Timeline, join, lock
from harness.sim.races.observers import observers
from harness.sim.races.regions import Region

Touch = tuple[Any, Region, bool]  # what has the buffer, which part of it, and whether it is written
Streams = Mapping[int, Timeline]
"""The current stream of each device that is not on its default one. It is never changed."""
DEFAULT_STREAMS: Streams = {}

is_on = False
_allowed: Collection[str] = ()
_timelines: dict[tuple[int, int], Timeline] = {}  # by device and stream id
_collective_timelines: set[Timeline] = set()  # those that have run something in this test
after_settling: list[Callable[[], None]] = []
before_synchronizing: list[Callable[[], None]] = []
before_the_host_waits: list[Callable[[Clock], None]] = []


class Thread:
    """One thread's part of the model."""

    __slots__ = ("follow", "host", "streams")

    def __init__(self, host: Host | None) -> None:
        self.host = host  # None while it runs the harness's own work, which the model never sees
        self.streams = DEFAULT_STREAMS
        self.follow: Callable[[], None] | None = None  # may change them, before each is read

    def timeline(self, index: int) -> Timeline:
        if self.follow is not None:
            self.follow()
        return self.streams.get(index) or defaults[index]


class _Here(threading.local):
    def __init__(self) -> None:
        # Until it is adopted. gloo's threads never are: of the program, they run only callbacks.
        self.thread = Thread(Host() if threading.get_ident() in _first_threads else None)


class _Defaults(dict[int, Timeline]):
    def __missing__(self, index: int) -> Timeline:
        return self.setdefault(index, timeline_of(index, 0))


_first_threads: set[int | None] = set()  # which were running before the simulator came
here = _Here()
defaults = _Defaults()


def timeline_of(index: int, stream_id: int) -> Timeline:
    if (timeline := _timelines.get((index, stream_id))) is None:
        name = f"stream {(index + 1) << 16 | stream_id:#x}" if stream_id else "the default stream"
        timeline = Timeline(f"{name} of cuda:{index}", index, stream_id)
        _suppose_earlier_work(timeline)
        timeline = _timelines.setdefault((index, stream_id), timeline)
    return timeline


def _suppose_earlier_work(timeline: Timeline) -> None:
    """A test stands for a piece of a program, which has used the default stream before."""
    if timeline.stream_id == 0:
        timeline.now += 1


def configure(*, verify: bool, allow_hazards: Collection[str]) -> None:
    global is_on, _allowed
    is_on, _allowed = verify, allow_hazards


def allows(rule: str) -> bool:
    return rule in _allowed


def start_afresh() -> None:
    """All work so far has ended."""
    settle()
    for timeline in tuple(_timelines.values()):
        _suppose_earlier_work(timeline)


def settle() -> None:
    with lock:
        for timeline in (*_timelines.values(), *_collective_timelines):
            timeline.settle()
        _collective_timelines.clear()
    for listener in after_settling:
        listener()


def adopt_thread() -> Host:
    host = here.thread.host = Host()
    return host


def current_host() -> Host | None:
    """None if the model does not follow what this thread does now."""
    return here.thread.host if is_on else None


@contextlib.contextmanager
def acting_as(host: Host | None) -> Iterator[None]:
    thread = here.thread
    before, thread.host = thread.host, host
    try:
        yield
    finally:
        thread.host = before


def launch(name: str, index: int, touches: Iterable[Touch], ticks: int = 1) -> Op | None:
    """Queue an op on the device's current stream. Every op pays for this, hence the inlining."""
    __tracebackhide__ = True
    thread = here.thread
    if (host := thread.host) is None:
        return None
    if thread.follow is not None:
        thread.follow()
    timeline = thread.streams.get(index) or defaults[index]
    op = timeline.launch(host, name, callers.user_site(), ticks)
    for owner, region, is_write in touches:
        buffer = owner.buffer
        if buffer is not None and buffer.only is timeline:
            log = buffer.writes if is_write else buffer.reads
            log[region] = op
            if len(log) > buffer.limit:
                with lock:
                    buffer.prune(log)
        else:
            touch(owner, region, is_write, op)
    if observers and ticks:
        for observer in observers:
            observer.launched(op)
    if findings.due:
        raise_due()
    return op


def launch_on(timeline: Timeline, host: Host, name: str, touches: Iterable[Touch]) -> Op:
    """Queue an op on any stream. It leaves a race for the caller to raise."""
    if timeline.is_collective:
        _collective_timelines.add(timeline)
    op = timeline.launch(host, name, callers.user_site())
    for observer in observers:
        observer.launched(op)
    for each in touches:
        touch(*each, op)
    return op


def check_order(name: str, index: int, touches: Iterable[Touch]) -> None:
    """Judge reads that come after the current stream's work, and at no known time after that."""
    __tracebackhide__ = True
    if (host := current_host()) is not None:
        op = here.thread.timeline(index).launch(host, name, callers.user_site(), 0)
        with lock:
            for owner, region, _ in touches:
                buffer = buffer_of(owner, index)
                if (earlier := buffer.conflict(region, False, op.seen, op.timeline)) is not None:
                    report(reports.between_streams(buffer, earlier, Access(op, "reads")))
        raise_due()


def touch(owner: Any, region: Region, is_write: bool, op: Op) -> None:
    with lock:
        buffer = buffer_of(owner, op.timeline.device)
        seen = op.seen
        while (earlier := buffer.conflict(region, is_write, seen, op.timeline)) is not None:
            if not (known.is_exempt(earlier.op.site) or known.is_exempt(op.site)):
                later = Access(op, "writes" if is_write else "reads")
                report(reports.between_streams(buffer, earlier, later))
                break
            op.timeline.wait(earlier.op.end())  # the wait that the line lacks
            seen = join(seen, earlier.op.end())
        buffer.add(region, is_write, op)


def buffer_of(owner: Any, index: int) -> Buffer:
    """Memory that was made while the model was not looking counts as made long ago."""
    if owner.buffer is None:
        made = Op(here.thread.timeline(index), 0, "an earlier op", owner.made_at, NOTHING)
        owner.buffer = Buffer(made, True)
    buffer: Buffer = owner.buffer
    return buffer


def report(race: reports.Report) -> None:
    if not allows(race.rule):
        for observer in observers:
            observer.raced(race)
        findings.add(race.text)
        settle()  # one missing wait would go on to be reported for every tensor behind it


def raise_due() -> None:
    __tracebackhide__ = True
    if findings.due:
        settle()  # or the tensors that die with the error's frames would be reported too
        findings.raise_due()


def record(timeline: Timeline) -> Clock:
    """An event. It fires after the stream's work, and after all that this thread has waited for."""
    if (host := current_host()) is None:
        return NOTHING
    timeline.wait(host.clock)
    return timeline.record()


def wait(timeline: Timeline, event: Clock) -> None:
    """Later work on the stream comes after the event."""
    if current_host() is not None:
        timeline.wait(event)
        for observer in observers:
            observer.waited(timeline, event)


def wait_on_host(event: Clock) -> None:
    if (host := current_host()) is not None:
        for check in before_the_host_waits:
            check(event)
        host.wait(event)
        for observer in observers:
            observer.host_waited(event)


def synchronize(event: Clock) -> None:
    """A wait that the program asks for. As on a GPU, an error from earlier work comes out here."""
    __tracebackhide__ = True
    wait_on_host(event)
    if findings.due and current_host() is not None:
        raise_due()


def synchronize_device(index: int) -> None:
    __tracebackhide__ = True
    if current_host() is not None:
        for finish in before_synchronizing:
            finish()
        with lock:
            timelines = (*_timelines.values(), *_collective_timelines)
        event: dict[Timeline, int] = {}
        for timeline in timelines:
            if timeline.device == index and (timeline.now > timeline.settled or timeline.seen):
                for other, tick in timeline.record().items():
                    event[other] = max(tick, event.get(other, 0))
        synchronize(event)


def install() -> None:
    configure(verify=True, allow_hazards=())
    _first_threads.update(thread.ident for thread in threading.enumerate())
    adopt_thread()
    autograd.blindfolds.append(lambda: acting_as(None))
    os.register_at_fork(after_in_child=_note_fork)


def _note_fork() -> None:
    global is_on
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    is_on = is_on and not machine.is_forked
