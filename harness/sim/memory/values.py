"""Storages without values, for ``shapes_only``.

Such a storage is a private mapping that nothing writes to, so it takes no RAM. It has addresses of
its own, by which libraries find tied weights, and code that reads them finds zeros and no crash.
"""

import ctypes
import dataclasses
import functools
import mmap
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness._compat.pointers import point_at, repoint
from harness._util import callers
from harness._util.regions import is_dense
from harness.sim.machine import CPU, machine
from harness.stand_ins import Contents, Number, state

# Floats are a job's payload, and integers steer it. Above its limit, a new storage has no values.
FLOAT_LIMIT, INTEGER_LIMIT = 2**18, 2**24
_NO_RESERVE = 0x4000 * (sys.platform == "linux")


@dataclasses.dataclass
class _Options:
    is_routing_balanced: bool = True
    reports_reads: bool = True
    host_bytes: int = 0  # that the program's missing CPU tensors would take
    host_peak: int = 0


options = _Options()


@functools.cache
def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_too_big(nbytes: int, dtype: torch.dtype) -> bool:
    if is_float(dtype):
        return nbytes > FLOAT_LIMIT
    return nbytes > INTEGER_LIMIT and not (dtype is torch.uint8 and _is_for_objects())


def _is_for_objects() -> bool:
    """Whether an object collective is running, whose pickles must arrive whatever their size."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any("_object" in c.co_name and c.co_filename.endswith("_c10d.py") for c in codes)


def of(host: Tensor) -> Contents | None:
    return getattr(host.untyped_storage(), "contents", None)


def is_missing(host: Tensor) -> bool:
    return host.layout is torch.strided and (found := of(host)) is not None and found.is_missing


def _map(nbytes: int) -> tuple[mmap.mmap | None, int]:
    if not nbytes:
        return None, 0
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    return mapping, ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def new_storage(nbytes: int, contents: Contents | None = None, is_fresh: bool = False) -> Any:
    mapping, address = _map(nbytes)
    storage = point_at(address, CPU, nbytes)
    storage.pages, storage.contents = mapping, contents or Contents(is_missing=True)
    storage.contents.is_fresh = is_fresh
    return storage


def resize(host: Any, nbytes: int, dtype: torch.dtype) -> bool:
    """Resize a CPU storage. Return False, with nothing done, if torch's own way will do."""
    contents: Contents | None = getattr(host, "contents", None)
    is_big = is_too_big(nbytes, dtype)
    if not (is_big or hasattr(host, "pages") or (contents and contents.is_missing)):
        return False
    (mapping, address), kept = _map(nbytes), min(nbytes, host.nbytes())
    if is_big or (kept and contents is not None and contents.is_missing):
        host.contents = Contents(is_missing=True)
    elif kept:
        ctypes.memmove(address, host.data_ptr(), kept)
    else:
        host.contents = None
    repoint(host, address, nbytes)
    host.pages = mapping
    if hasattr(host, "share"):
        host.share = _HostShare(nbytes)
    return True


class _HostShare:
    """Counts as host memory for as long as it lives."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        options.host_bytes += nbytes
        if options.host_bytes > options.host_peak:
            options.host_peak = options.host_bytes
            machine.observers.tell("host_memory_grew", options.host_peak)

    def __del__(self, options: _Options = options) -> None:
        options.host_bytes -= self._nbytes


def count_on_host(storage: Any) -> None:
    """Count a missing storage that is one of the program's CPU tensors, and no device's."""
    if not hasattr(storage, "share"):
        storage.share = _HostShare(storage.nbytes())


def covers_storage(host: Tensor) -> bool:
    return host.nbytes == host.untyped_storage().nbytes() and is_dense(host)


def number_for(host: Tensor) -> Tensor:
    """Return one element that stands for all of the tensor's."""
    if is_missing(host) or not host.numel():
        number = (of(host) or Contents()).number(host.dtype)
        return torch.scalar_tensor(number, dtype=host.dtype, device=CPU)
    return host.as_strided((), ()).clone()


def with_values(host: Tensor) -> Tensor:
    """Return a tensor that can be read: itself, or its one number expanded."""
    return number_for(host).expand(host.shape) if is_missing(host) else host


def give_values(host: Tensor) -> None:
    """Write a missing storage's number into its memory, after which it is missing no more."""
    storage: Any = host.untyped_storage()
    contents: Contents = storage.contents
    storage.contents = Contents() if contents.is_stand_in and not contents.is_fresh else None
    if contents.fill is not None and contents.dtype is not None:
        torch.empty(0, dtype=contents.dtype, device=CPU).set_(storage).fill_(contents.fill)


def spoil(host: Tensor) -> None:
    """Note that some of its values are now stand-ins."""
    if (contents := of(host)) is None:
        vars(host.untyped_storage())["contents"] = Contents()
    else:
        contents.spoil()


def note_written(host: Tensor, is_stand_in: bool) -> None:
    """Note that all of the tensor has really been written."""
    if is_stand_in or is_missing(host):
        spoil(host)
    elif of(host) is not None and covers_storage(host):
        vars(host.untyped_storage())["contents"] = None


def overwrite(host: Tensor, fill: Number | None = None, is_exact: bool = False) -> None:
    """Put one number in place of all of a tensor's values. None is the usual stand-in."""
    notes, contents = vars(host.untyped_storage()), of(host)
    if not host.numel():
        return
    if not is_missing(host) and (host.nbytes <= FLOAT_LIMIT or is_exact):
        host.fill_(Contents().number(host.dtype) if fill is None else fill)
        note_written(host, not is_exact)
    elif covers_storage(host):
        notes["contents"] = Contents(True, not is_exact, fill, host.dtype)
    elif contents is None or not contents.is_missing:
        notes["contents"] = Contents(is_missing=True)
    elif not (is_exact and contents.is_exact_as(host.dtype) and contents.fill == fill):
        contents.spoil()


def note_read(what: str, hosts: Sequence[Tensor], decides_shape: bool = False) -> None:
    """Report it if the program reads a stand-in. An integer is a count or an index to it."""
    read = [each for each in hosts if (found := of(each)) and not found.is_exact_as(each.dtype)]
    if read and options.reports_reads and machine.host is not None:
        state.has_been_read = True
        is_count = any(not is_float(each.dtype) and each.dtype is not torch.bool for each in read)
        machine.observers.tell(
            "stand_in_read", what, callers.user_line(), decides_shape or is_count
        )
