"""Recording all that a trace shows of this process."""

import contextlib
from collections.abc import Iterator

from harness import devices
from harness.collectives.in_rank import tracing
from harness.tracing.logs import Log
from harness.tracing.records import Job, Seat

_running: list["Recording"] = []  # two, for a marked test under harness-sim with both options


class Recording:
    """Records this process into a log in ``folder``, from now until ``stop``."""

    def __init__(self, folder: str, kind: devices.DeviceKind, seat: Seat | None = None) -> None:
        self.folder = folder
        self.log = Log(folder)
        if seat is not None:
            self.log.take_seat(seat)
        self._exit = contextlib.ExitStack()
        self._exit.callback(self.log.close)
        self._exit.enter_context(tracing.recording(self.log))
        self._exit.enter_context(kind.tracing(self.log))
        _running.append(self)

    def stop(self) -> None:
        _running.remove(self)
        self._exit.close()


def take_seat(job: Job, rank: int) -> None:
    for recording in _running:
        recording.log.take_seat(Seat(job, rank))


def mark(error: BaseException) -> None:
    for recording in _running:
        recording.log.mark(error)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Pause recording for the harness's own work. Printing one tensor takes hundreds of ops."""
    logs = [recording.log for recording in _running]
    for log in logs:
        log.is_paused = True
    try:
        yield
    finally:
        for log in logs:
            log.is_paused = False
