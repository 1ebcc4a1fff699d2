"""Stream capture: which streams a CUDA graph is being recorded on, and what CUDA then refuses."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from harness._util.callers import where
from harness.sim.machine.clocks import Clock, Launch, Stream

_UNSUPPORTED = "operation not permitted when stream is capturing"


class Capture:
    """One graph's. A stream joins it by waiting for captured work."""

    def __init__(self, origin: Stream, pool_id: tuple[int, int]) -> None:
        self.origin, self.pool_id = origin, pool_id
        self.generators: dict[Any, Any] = {}  # see ops/generators.py
        self.steps: list[Callable[[Launch | None], object]] = []  # each takes the replay's launch
        self.joined: dict[Stream, tuple[int, str]] = {}  # each one's tick then, and the line
        self._refused = ""

    def join(self, stream: Stream) -> None:
        if stream.stream_id == 0:
            self.refuse(
                "operation would make the legacy stream depend on a capturing blocking stream",
                "The default stream cannot wait for captured work. If backward did this, warm up "
                "on a side stream, and keep no loss or output of an earlier step alive",
            )
        stream.now += 1  # so that an event recorded from now on is a captured one
        self.joined[stream], captures[stream] = (stream.now, where()), self

    def refuse(self, words: str, advice: str) -> NoReturn:
        """Raise CUDA's error, which also spoils the capture."""
        self._refused = self._refused or f"{words}, at {where()}"
        raise torch.AcceleratorError(f"CUDA error: {words}\n{advice}. Called at {where()}.")

    def end(self) -> None:
        seen = self.origin.clock()
        loose = [
            (stream, line)
            for stream, (tick, line) in self.joined.items()
            if stream.now > max(tick, stream.settled, seen.get(stream, 0))
        ]
        for stream in self.joined:  # nothing that was captured has run, so it races with nothing
            stream.settled = stream.finished = stream.now
            del captures[stream]
        if self._refused:
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture\n"
                f"That was: {self._refused}."
            )
        for stream, line in loose:
            raise torch.AcceleratorError(
                f"CUDA error: capturing stream has unjoined work\n{stream.name} joined the capture "
                f"at {line}. Before the capture ends, make its first stream wait for that one, "
                f"with wait_stream or the work's wait(). Ended at {where()}."
            )


captures: dict[Stream, Capture] = {}


def _capture_of(work: Clock) -> Capture | None:
    found = (
        each for stream, each in captures.items() if work.get(stream, 0) >= each.joined[stream][0]
    )
    return next(found, None)


def note_stream_wait(stream: Stream, work: Clock) -> None:
    if (capture := _capture_of(work)) is None or captures.get(stream) is capture:
        return
    if stream in captures:
        capture.refuse(
            "operation would result in a merge of separate capture sequences",
            "Two captures cannot wait for each other",
        )
    capture.join(stream)


def refuse_host_wait(work: Clock) -> None:
    if (capture := _capture_of(work)) is not None:
        capture.refuse(
            _UNSUPPORTED,
            "Captured work does not run, so the host cannot wait for it, as item(), printing, a "
            "mask as an index, query() and synchronize() do. Move that out of the capture",
        )
