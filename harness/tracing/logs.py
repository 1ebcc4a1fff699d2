"""One process's records, on disk.

Each is written at once, since the runs that are worth a look end with their ranks killed. The log
is a series of files, so that its reader can delete what it has read.
"""

import contextlib
import itertools
import os
import pickle
import uuid
from pathlib import Path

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
        new = os.open(f"{self._stem}.new", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if self._descriptor is None:
            self._descriptor = new
        else:  # so that another thread never holds a closed one
            os.dup2(new, self._descriptor, inheritable=False)
            os.close(new)
        os.rename(f"{self._stem}.new", f"{self._stem}.{number}")  # now that the last one is whole


class Reader:
    """Reads a log once, which may still be growing."""

    def __init__(self, first_file: Path) -> None:
        self.pid = int(first_file.stem.partition("-")[0])
        self._path, self._offset = first_file, 0

    def read(self, most: int) -> list[Record]:
        """Return the next records. Fewer than ``most`` are all that there are for now."""
        records: list[Record] = []
        following = self._path.with_suffix(f".{int(self._path.suffix[1:]) + 1}")
        is_whole = following.exists()
        # The last record may be torn, and a script may clear the temporary folder.
        with (
            contextlib.suppress(EOFError, pickle.UnpicklingError, FileNotFoundError),
            self._path.open("rb") as file,
        ):
            file.seek(self._offset)
            while len(records) < most:
                records.append(pickle.load(file))
                self._offset = file.tell()
        if len(records) == most or not is_whole:
            return records
        self._path.unlink(missing_ok=True)
        self._path, self._offset = following, 0
        return records + self.read(most - len(records))


def first_files(folder: str) -> list[Path]:
    return sorted(Path(folder).glob("*.0"))
