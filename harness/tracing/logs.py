"""One process's records, on disk.

Each is written at once, since the runs that are worth a look end with their ranks killed. A long
run keeps its end, where the fault is: the log is a series of files, of which the last two stay.
"""

import contextlib
import itertools
import os
import pickle
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.tracing.records import Fault, Record, Seat, now

RECORDS_A_FILE = 100_000
_PROTOCOL = 4  # processes under harness-sim may have other versions of Python


class Log:
    """The log of one process.

    Any thread may write, also from a destructor. A forked child starts a log of its own.
    """

    def __init__(self, folder: str) -> None:
        self.seat: Seat | None = None
        self.is_paused = False
        self._folder = folder
        self._descriptor: int | None = None
        self._pid = 0
        self._is_closed = False
        self._marked: tuple[str, str] | None = None

    def take_seat(self, seat: Seat) -> None:
        self.write(seat)
        self.seat = seat

    def mark(self, error: BaseException) -> None:
        """Log an error once, though it is seen again on its way out."""
        try:
            text = str(error)
        except Exception:
            text = ""
        if (fault := (type(error).__name__, text)) != self._marked:
            self.write(Fault(now(), *fault))
            self._marked = fault

    def write(self, record: Record) -> None:
        if self._is_closed or self.is_paused:
            return
        try:
            if self._pid != os.getpid():
                self._begin()
            files, place = divmod(next(self._count), RECORDS_A_FILE)
            if files and not place:
                self._go_on_in(files)
            if self._descriptor is not None:
                os.write(self._descriptor, pickle.dumps(record, _PROTOCOL))
        except OSError:  # as when the run is over and its folder gone, which is no fault of an op's
            self._is_closed = True

    def close(self) -> None:
        self._is_closed = True
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _begin(self) -> None:
        self._count, self._pid, self.seat = itertools.count(), os.getpid(), None
        self._stem = os.path.join(self._folder, f"{self._pid}-{uuid.uuid4().hex}")
        self._go_on_in(0)

    def _go_on_in(self, number: int) -> None:
        new = os.open(f"{self._stem}.{number}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if self.seat is not None:
            os.write(new, pickle.dumps(self.seat, _PROTOCOL))
        if self._descriptor is None:
            self._descriptor = new
        else:  # so that another thread never holds a closed one
            os.dup2(new, self._descriptor, inheritable=False)
            os.close(new)
        if number > 1:
            os.unlink(f"{self._stem}.{number - 2}")


class Written(NamedTuple):
    """A log as it was found."""

    pid: int
    files: tuple[Path, ...]

    @property
    def has_lost_its_start(self) -> bool:
        return self.files[0].suffix != ".0"

    def records(self) -> Iterator[Record]:
        for path in self.files:
            # The last record may be torn, and a process that outlives the run may drop a file.
            with (
                contextlib.suppress(EOFError, pickle.UnpicklingError, FileNotFoundError),
                path.open("rb") as file,
            ):
                while True:
                    yield pickle.load(file)


def found_in(folder: str) -> list[Written]:
    paths = sorted(Path(folder).iterdir(), key=lambda path: (path.stem, int(path.suffix[1:])))
    return [
        Written(int(stem.partition("-")[0]), tuple(files))
        for stem, files in itertools.groupby(paths, lambda path: path.stem)
    ]
