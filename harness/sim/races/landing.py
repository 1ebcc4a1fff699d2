"""A ``non_blocking`` copy to pinned memory lands only when the host waits for it.

Until then the memory holds NaN. The model sees most reads and reports them, but not one through a
bare address. Such a read must not pass by luck.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from harness.sim.machine.clocks import Clock, Launch, lock
from harness.sim.memory import regions, storages
from harness.sim.memory.regions import View
from harness.sim.races import findings

_MOST_HELD = 256  # in a loop that never waits, the oldest then lands


class _Held(NamedTuple):
    launch: Launch
    storage: weakref.ref[UntypedStorage]
    view: View
    values: np.ndarray


_held: list[_Held] = []


def hold_back(target: Tensor, launch: Launch) -> None:
    """Call it once ``op`` has filled ``target``."""
    if "host-race" in findings.allowed:
        return
    storage, view = target.untyped_storage(), storages.view_of(target)
    array = regions.as_array(view, storage.data_ptr())
    with lock:
        _held[:] = [each for each in _held if each.storage() is not None]
        if len(_held) == _MOST_HELD:
            _land(_held.pop(0))
        _held.append(_Held(launch, weakref.ref(storage), view, array.copy()))
        array[...] = np.void(b"\xff" * array.itemsize)


def land_in(tensor: Tensor) -> None:
    """A GPU or the harness is about to use this host memory, and must find the values there."""
    if _held and tensor.layout is torch.strided:
        storage, view = tensor.untyped_storage(), storages.view_of(tensor)
        _land_all(lambda each: each.storage() is storage and regions.overlap(each.view, view))


def land_before(event: Clock) -> None:
    if _held:
        _land_all(lambda each: each.launch.is_before(event))


def _land_all(is_due: Callable[[_Held], bool]) -> None:
    with lock:
        for each in tuple(_held):
            if is_due(each):
                _held[:] = [other for other in _held if other is not each]
                _land(each)


def _land(held: _Held) -> None:
    if (storage := held.storage()) is not None and regions.fits(held.view, storage.nbytes()):
        regions.as_array(held.view, storage.data_ptr())[...] = held.values
