"""The large parts of a pickle, written once to a file in memory that each receiver maps.

A receiver's mapping is private, so it pays only for the pages that it writes, and nobody else sees
them change.
"""

import ctypes
import mmap
import os
import pickle
import sys
import weakref
from typing import Any

from harness._util import scratch

LEAST_BYTES = 1 << 18
# torch aligns a storage to 64 bytes, and glibc puts a large one that far into pages of its own.
_LEAD = 64
_MAP_FIXED = 0x10
_OWN_MAPPING = 2  # a flag of glibc's, in the size that precedes a block

Span = tuple[int, int]  # where a part starts in the file, and where it ends


class Bulk:
    """A file in memory for large parts.

    It has no name, and goes with the last process that has it.
    """

    def __init__(self, descriptor: int | None = None, spans: tuple[Span, ...] = ()) -> None:
        self.descriptor = scratch.memory_file("harness-value") if descriptor is None else descriptor
        self.spans = spans
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def add(self, part: Any) -> None:
        end = self.spans[-1][1] if self.spans else 0
        start = end + -end % mmap.PAGESIZE + _LEAD
        with open(self.descriptor, "wb", closefd=False) as file:
            file.seek(start)
            file.write(part)
            self.spans += ((start, file.tell()),)

    def parts(self) -> list[memoryview]:
        """Map the parts as they were added, whatever was written to those of an earlier call."""
        mapping = _Mapping(self.descriptor, 0, access=mmap.ACCESS_COPY)
        mapping.bulk = weakref.ref(self)
        return [memoryview(mapping)[start:end] for start, end in self.spans]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the contents, for another machine, which a descriptor cannot reach."""
        return _from_parts, tuple(map(pickle.PickleBuffer, self.parts()))


class _Mapping(mmap.mmap):
    bulk: weakref.ref[Bulk]


def _from_parts(*parts: bytearray) -> Bulk:
    bulk = Bulk()
    for part in parts:
        bulk.add(part)
    return bulk


def fill(address: int, part: memoryview) -> None:
    """Give new memory from ``malloc`` the contents of one of a bulk's parts.

    A tensor that merely pointed into the mapping could not be resized, as FSDP resizes storages. So
    the file is mapped over the tensor's own pages, where freeing the tensor will unmap those.
    """
    source, size, mapping = _address_of(part), len(part), part.obj
    bulk = mapping.bulk() if isinstance(mapping, _Mapping) else None
    head = mmap.PAGESIZE - _LEAD
    middle = (size - head) // mmap.PAGESIZE * mmap.PAGESIZE
    if bulk is None or not _has_own_pages(address, size):
        ctypes.memmove(address, source, size)
        return
    offset = source + head - _address_of(mapping)
    mapped = _map_over(address + head, middle, bulk.descriptor, offset)
    if mapped != address + head:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    ctypes.memmove(address, source, head)
    ctypes.memmove(address + head + middle, source + head + middle, size - head - middle)


def _has_own_pages(address: int, size: int) -> bool:
    """Whether glibc mapped this block by itself, going by its header.

    Another allocator would reuse the pages, trusting them.
    """
    if sys.platform != "linux" or address % mmap.PAGESIZE != _LEAD:
        return False
    header = ctypes.c_size_t * 2
    skipped, length = header.from_address(address - ctypes.sizeof(header))
    mapped = skipped + length - _OWN_MAPPING
    is_whole = mapped % mmap.PAGESIZE == 0 and 0 <= mapped - _LEAD - size < 2 * mmap.PAGESIZE
    return bool(skipped == _LEAD - ctypes.sizeof(header) and is_whole)


def _map_over(address: int, size: int, descriptor: int, offset: int) -> int:
    """Map a file at ``address``, which Python's mmap cannot do."""
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    return int(call(address, size, access, flags, descriptor, offset))


def _address_of(buffer: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
