"""``non_blocking`` copies of pinned memory, until the host waits for them.

The checker sees most of the host's accesses, but none through a bare address. So a download holds
NaN until that wait, and cannot be read by luck. And the bytes of an upload that NumPy can reach
must still have their checksum at that wait.
"""

import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness._util import callers, regions
from harness.sim.machine.clocks import NOTHING, Launch, lock
from harness.sim.memory import pinning, storages, values
from harness.sim.races import findings, reports
from harness.sim.races.buffers import Access

_MOST_PENDING = 256  # in a loop that never waits, the oldest is then finished


class _Copy(NamedTuple):
    launch: Launch
    storage: Callable[[], Any]  # an upload keeps it alive
    view: regions.View
    values: np.ndarray | None  # that a download holds back
    checksum: int = 0  # of an upload


_pending: list[_Copy] = []


def note_download(target: Tensor, launch: Launch) -> None:
    """Note that ``launch`` has filled ``target`` from a device."""
    storage, view = target.untyped_storage(), storages.view_of(target)
    array = regions.as_array(view, storage.data_ptr())
    if "host-race" not in findings.allowed and not values.is_missing(target):
        _add(_Copy(launch, weakref.ref(storage), view, array.copy()))
        array[...] = np.void(b"\xff" * array.itemsize)


def note_upload(source: Tensor, view: regions.View, launch: Launch) -> None:
    storage = source.untyped_storage()
    if pinning.block_of(source).history.has_array and regions.fits(view, storage.nbytes()):
        finish(lambda each: each.storage() is storage and each.view == view)
        checksum = zlib.crc32(regions.as_array(view, storage.data_ptr()).tobytes())
        _add(_Copy(launch, lambda: storage, view, None, checksum))


def before_use(tensor: Tensor, is_write: bool = False) -> None:
    """Finish the copies that a GPU's or the harness's use of this memory would upset."""
    if _pending and tensor.layout is torch.strided:
        storage, view = tensor.untyped_storage(), storages.view_of(tensor)
        finish(
            lambda each: (
                (is_write or each.values is not None)
                and each.storage() is storage
                and regions.overlap(each.view, view)
            )
        )


def finish(is_due: Callable[[_Copy], bool]) -> None:
    with lock:
        due = [each for each in _pending if each.storage() is None or is_due(each)]
        _pending[:] = [each for each in _pending if not any(each is other for other in due)]
        for launch, find_storage, view, held_back, checksum in due:
            if (storage := find_storage()) is None or not regions.fits(view, storage.nbytes()):
                continue
            array = regions.as_array(view, storage.data_ptr())
            if held_back is not None:
                array[...] = held_back
            elif not launch.is_before(NOTHING) and zlib.crc32(array.tobytes()) != checksum:
                copy, site = Access(launch, "reads"), callers.user_site()
                findings.add(reports.through_an_array(storage.block.history, copy, site))


def _add(copy: _Copy) -> None:
    with lock:
        _pending.append(copy)
        finish(lambda each: len(_pending) > _MOST_PENDING and each is _pending[0])
