"""The observer that finds races: it holds each access against the earlier ones of its block."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from harness._util import regions
from harness._util.regions import Region
from harness.sim.machine import machine
from harness.sim.machine.clocks import Event, Launch, Stream, join, lock
from harness.sim.machine.observers import Touch
from harness.sim.memory import pinning, storages
from harness.sim.races import exemptions, findings, host_copies, pinned, reports, threads
from harness.sim.races.buffers import Access, Buffer, buffer_of
from harness.sim.races.frees import Frees, judge_write


class Checker:
    """There is one in a process. It watches the machine while the checks are on."""

    def __init__(self) -> None:
        self._frees = Frees()
        self._held = weakref.WeakKeyDictionary[Any, list[Buffer]]()  # by the call that holds them
        self._issues = weakref.WeakKeyDictionary[Stream, threads.Issue]()  # the latest on each

    def launched(self, launch: Launch, touches: Sequence[Touch]) -> None:
        stream = launch.stream
        for block, region, is_write in touches:
            buffer = block.history
            if buffer is not None and buffer.only is stream:  # as for most, so it is inlined
                log = buffer.writes if is_write else buffer.reads
                log[region] = launch
                if len(log) > buffer.limit:
                    with lock:
                        buffer.prune(log)
            else:
                _touch(buffer_of(block, stream), region, is_write, launch)

    def allocated(self, block: Any, launch: Launch | None, is_written: bool) -> None:
        old = block.history
        if launch is None:  # perhaps the result of a work that alone has kept it alive
            block.history = None if old else vars(block.host).get("history")
            if block.history is not None:
                block.history.is_freed = False
            return
        block.history = Buffer(launch, is_written)
        if self._frees.early and block.nbytes:
            self._frees.allocate(block.history)
        if old is not None and old.only is None:  # it has been resized
            self._frees.free(old)

    def freed(self, block: Any) -> None:
        if (buffer := block.history) is not None and buffer.only is None:
            self._frees.drop(buffer)

    def stream_recorded(self, block: Any, stream: Stream) -> None:
        buffer_of(block, machine.current_stream(stream.device_index)).record_stream(stream)

    def issued(self, call: Any, touches: Sequence[Touch]) -> None:
        """Hold an async collective's tensors until its wait, or else use ``record_stream``."""
        blocks = {id(block): block for block, _, _ in touches}.values()
        for block in blocks:
            vars(block.host)["history"] = block.history
        if call.is_async and (call.is_message or call.rules is None):
            for block in blocks:
                block.history.record_stream(call.communicator)
        elif call.is_async:
            self._held[call] = [block.history for block in blocks]
            for block in blocks:
                block.history.hold(call.launch)
        if call.rules is not None:
            threads.note_issue(self._issues, call.communicator, call.launch.name)

    def awaited(self, call: Any) -> None:
        for buffer in self._held.pop(call, ()):
            self._frees.let_go(buffer, call.launch)

    def pinned(self, tensor: Tensor) -> None:
        pinned.watch(tensor)

    def copying(self, on_host: Tensor, is_written: bool) -> None:
        pinned.watch(on_host)  # memory that cudaHostRegister has pinned gets known only here
        host_copies.before_use(on_host, is_written)

    def copied(self, launch: Launch, on_host: Tensor, is_written: bool) -> None:
        view = storages.view_of(on_host)
        if is_written:
            pinning.block_of(on_host).history.add(view, True, launch)  # which may be a new tensor
            host_copies.note_download(on_host, launch)
        else:
            host_copies.note_upload(on_host, view, launch)

    def host_used(self, name: str, on_host: Tensor, is_write: bool) -> None:
        pinned.access(name, on_host, is_write)

    def host_waiting(self, event: Event) -> None:
        host_copies.finish(lambda copy: copy.launch.is_before(event.clock))

    def settled(self) -> None:
        self._frees.early.clear()
        host_copies.finish(lambda copy: True)


def _touch(buffer: Buffer, region: Region, is_write: bool, launch: Launch) -> None:
    with lock:
        seen = launch.seen
        if launch.stream is not buffer.only:
            buffer.only = (
                None  # first, or its own stream could add to the logs while we search them
            )
        if is_write and buffer.may_reuse and regions.overlap(region, region):  # unless it is empty
            judge_write(buffer, launch)
        while (earlier := buffer.conflict(region, is_write, seen, launch.stream)) is not None:
            if not any(map(exemptions.covers, (earlier.launch.site, launch.site))):
                later = Access(launch, "writes" if is_write else "reads")
                findings.add(reports.between_streams(buffer, earlier, later))
                break
            launch.stream.wait(earlier.launch.end())  # the wait that the line lacks
            seen = join(seen, earlier.launch.end())
        buffer.add(region, is_write, launch)


_checker = Checker()


def configure(*, verify: bool, allow_hazards: Collection[str]) -> None:
    findings.is_on, findings.allowed = verify, allow_hazards
    (machine.observers.add if verify else machine.observers.remove)(_checker)


def check_ready(name: str, tensor: Tensor) -> None:
    """Judge a read that comes after the current stream's work, and at no known time after that."""
    stream = machine.current_stream(tensor.device.index)
    if findings.is_on and (launch := machine.launch(stream, name, (), ticks=0)) is not None:
        with lock:
            for block, region, _ in storages.touches_of(tensor, False):
                buffer = buffer_of(block, stream)
                if (earlier := buffer.conflict(region, False, launch.seen, stream)) is not None:
                    findings.add(reports.between_streams(buffer, earlier, Access(launch, "reads")))
        machine.raise_late_error()
