"""Sharing a machine's GPUs among processes, through file locks that die with their holder.

A process takes its whole set at once or nothing, and never waits while it holds one, so there is no
deadlock. Waiters queue, and none takes a GPU that an earlier one could use, so none starves.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import DeviceUnavailable, HarnessError

if TYPE_CHECKING:
    from filelock import BaseFileLock

Waiting = Callable[[], AbstractContextManager[object]]

# Not the user's own temporary folder, since all users and virtual environments must meet here.
_FOLDER = "/tmp/sharding-harness-leases"
_POLL_SECONDS = 0.05
_ASLEEP_SECONDS = 10.0  # a waiter that is this late, stopped by Ctrl-Z say, holds nobody up
_held: list["Lease"] = []


class Lease:
    """The locks on some GPUs, held by the driver for one crew, or for several nested ones."""

    def __init__(self, folder: Path, locks: "dict[str, BaseFileLock]") -> None:
        self.gpus = tuple(locks)
        self.taken_at = time.monotonic()
        self._folder, self._locks = folder, locks
        self._users = 1
        _held.append(self)

    def is_wanted(self) -> bool:
        with _lock(self._folder / "mutex"):
            return any({*gpus} & {*self.gpus} for _, gpus in _queue(self._folder))

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            _held.remove(self)
            for lock in self._locks.values():
                lock.release()


def acquire(count: int, visible: Sequence[str], waiting: Waiting = contextlib.nullcontext) -> Lease:
    """``count`` of the ``visible`` GPUs. ``waiting`` is entered if they are not free at once."""
    if count > len(visible):
        raise DeviceUnavailable(f"needs {count} GPUs, {len(visible)} present")
    folder = _folder()
    if lease := _try(folder, count, visible, None):
        return lease
    for lease in _held:  # ranks within ranks' lifetime, of one test or fixture
        if len(lease.gpus) >= count:
            lease._users += 1
            return lease
    if _held:
        raise HarnessError(
            f"{count} more GPUs are not free, and waiting while this process holds others could "
            "deadlock. Close the open RankPool first, or open the larger one first."
        )
    with waiting(), _ticket(folder, visible) as ticket:
        while not (lease := _try(folder, count, visible, ticket)):
            ticket.touch()
            time.sleep(_POLL_SECONDS)
        return lease


def _try(folder: Path, count: int, visible: Sequence[str], ticket: Path | None) -> Lease | None:
    with _lock(folder / "mutex"):
        ahead = [gpus for other, gpus in _queue(folder) if ticket is None or other < ticket]
        locks = {}
        for gpu in visible:
            lock = _lock(folder / ("gpu-" + re.sub(r"[^\w-]", "_", gpu)))
            if not any(gpu in gpus for gpus in ahead) and _take(lock):
                locks[gpu] = lock
            if len(locks) == count:
                return Lease(folder, locks)
        for lock in locks.values():
            lock.release()
    return None


@contextlib.contextmanager
def _ticket(folder: Path, visible: Sequence[str]) -> Iterator[Path]:
    with _lock(folder / "mutex"):
        last = max((int(path.stem) for path in folder.glob("*.ticket")), default=0)
        ticket = folder / f"{last + 1:012}.ticket"
        (lock := _lock(ticket)).acquire()
        with ticket.open("x") as file:
            json.dump(list(visible), file)
        ticket.chmod(0o644)
    try:
        yield ticket
    finally:
        with _lock(folder / "mutex"):
            _discard(ticket, lock)


def _queue(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """The living waiters, with the GPUs that each can see. Call it under the mutex."""
    for ticket in sorted(folder.glob("*.ticket")):
        if _take(lock := _lock(ticket)):
            _discard(ticket, lock)
        elif time.time() - ticket.stat().st_mtime < _ASLEEP_SECONDS:
            yield ticket, json.loads(ticket.read_text())


def _discard(ticket: Path, lock: "BaseFileLock") -> None:
    ticket.unlink(missing_ok=True)
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)


def _lock(path: Path) -> "BaseFileLock":
    import filelock

    return filelock.FileLock(f"{path}.lock", mode=0o666, thread_local=False)


def _take(lock: "BaseFileLock") -> bool:
    with contextlib.suppress(TimeoutError):
        return bool(lock.acquire(blocking=False))
    return False


def _folder() -> Path:
    folder = Path(os.environ.get("HARNESS_LEASES") or _FOLDER)
    try:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o777)
        with _lock(folder / "mutex"):
            return folder
    except OSError as error:
        raise HarnessError(
            f"GPU leases need a folder that can be written ({error}). Name one in HARNESS_LEASES, "
            "the same for every run on this machine."
        ) from None
