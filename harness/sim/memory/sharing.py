"""How much of each GPU each process holds, in a file that all of them share. It uses no torch.

A process keeps a lock on its own record. The system drops that when the process ends, however it
does, and so the memory is free again, as on a GPU.
"""

import contextlib
import fcntl
import mmap
import os
import struct
import threading
from collections.abc import Iterator
from typing import NamedTuple

_RECORD = struct.Struct("qqq232s")
_HEADER = struct.Struct("qq")  # the GPU's highest use so far, and how many records it has
_COMMON_BYTES = 2**13  # at the start of the file
_GPU_BYTES = 2**12 * _RECORD.size  # the header takes the place of one record


class Holder(NamedTuple):
    """A process with a context on a GPU."""

    pid: int
    rank: int  # -1 if it is none
    nbytes: int
    line: str  # of the program, where it first used this GPU


class SharedGpus:
    """One process's view of the file. It must be the only one: closing any drops all the locks."""

    def __init__(self, descriptor: int) -> None:
        self._file = descriptor
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._own: dict[int, int] = {}  # the offset of this process's record, by GPU
        self._lock = threading.RLock()

    def common_memory(self) -> memoryview:
        """Map the part that is no GPU's. Keep it, since it has a descriptor too."""
        os.pwrite(self._file, b"\0", _COMMON_BYTES)  # which lengthens the file, and cuts nothing
        return memoryview(mmap.mmap(self._file, _COMMON_BYTES))

    def hold(self, slot: int, holder: Holder, capacity: int | None) -> bool:
        """Set this process's share of a GPU, unless all shares would exceed the capacity."""
        with self._locked(slot) as (start, peak, records):
            own = self._own.get(slot)
            others = sum(each.nbytes for at, each in records.items() if each and at != own)
            if capacity is not None and others + holder.nbytes > capacity:
                return False
            if own is None:
                unused = (at for at, each in records.items() if each is None)
                own = self._own[slot] = next(unused, start + (1 + len(records)) * _RECORD.size)
                fcntl.lockf(self._file, fcntl.LOCK_EX, 1, own)
            line = os.fsencode(holder.line)[-232:]
            os.pwrite(self._file, _RECORD.pack(*holder[:3], line), own)
            header = max(peak, others + holder.nbytes), len(records) + (own not in records)
            os.pwrite(self._file, _HEADER.pack(*header), start)
            return True

    def leave(self, slot: int) -> None:
        with self._lock:
            if (own := self._own.pop(slot, None)) is not None:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, own)

    def holders(self, slot: int) -> list[Holder]:
        with self._locked(slot) as (_, _, records):
            return [each for each in records.values() if each is not None]

    def used(self, slot: int) -> int:
        return sum(each.nbytes for each in self.holders(slot))

    def peak(self, slot: int) -> int:
        with self._locked(slot) as (_, peak, _):
            return peak

    @contextlib.contextmanager
    def _locked(self, slot: int) -> Iterator[tuple[int, int, dict[int, Holder | None]]]:
        """Lock a GPU. Give its offset, its peak and its records, with None for the unused ones."""
        start = _COMMON_BYTES + 1 + slot * _GPU_BYTES
        with self._lock:
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, start)
            try:
                header = os.pread(self._file, _HEADER.size, start).ljust(_HEADER.size, b"\0")
                peak, count = _HEADER.unpack(header)
                offsets = (start + (1 + number) * _RECORD.size for number in range(count))
                yield start, peak, {at: self._read(slot, at) for at in offsets}
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, start)

    def _read(self, slot: int, offset: int) -> Holder | None:
        if offset != self._own.get(slot):
            with contextlib.suppress(BlockingIOError, PermissionError):  # its process lives
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, offset)
                return None
        pid, rank, nbytes, line = _RECORD.unpack(os.pread(self._file, _RECORD.size, offset))
        return Holder(pid, rank, nbytes, os.fsdecode(line.rstrip(b"\0")))
