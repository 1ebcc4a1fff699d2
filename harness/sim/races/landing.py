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

from harness.sim import memory
from harness.sim.races import regions, tracking
from harness.sim.races.clocks import NOTHING, Clock, Op, lock
from harness.sim.races.regions import View

_MOST_HELD = 256  # in a loop that never waits, the oldest then lands


class _Held(NamedTuple):
    op: Op
    storage: weakref.ref[UntypedStorage]
    view: View
    values: np.ndarray


_held: list[_Held] = []


def hold_back(target: Tensor, op: Op) -> None:
    """Call it once ``op`` has filled ``target``."""
    if tracking.allows("host-race"):
        return
    storage, view = target.untyped_storage(), memory.view_of(target)
    array = regions.as_array(view, storage.data_ptr())
    with lock:
        _held[:] = [each for each in _held if each.storage() is not None]
        if len(_held) == _MOST_HELD:
            _land(_held.pop(0))
        _held.append(_Held(op, weakref.ref(storage), view, array.copy()))
        array[...] = np.void(b"\xff" * array.itemsize)


def land_in(tensor: Tensor) -> None:
    """A GPU or the harness is about to use this host memory, and must find the values there."""
    if _held and tensor.layout is torch.strided:
        storage, view = tensor.untyped_storage(), memory.view_of(tensor)
        _land_all(lambda each: each.storage() is storage and regions.overlap(each.view, view))


def _land_before(event: Clock) -> None:
    if _held:
        _land_all(lambda each: each.op.is_before(event))


def _land_all(is_due: Callable[[_Held], bool]) -> None:
    with lock:
        for each in tuple(_held):
            if is_due(each):
                _held[:] = [other for other in _held if other is not each]
                _land(each)


def _land(held: _Held) -> None:
    if (storage := held.storage()) is not None and regions.fits(held.view, storage.nbytes()):
        regions.as_array(held.view, storage.data_ptr())[...] = held.values


def install() -> None:
    tracking.before_the_host_waits.insert(0, _land_before)
    tracking.after_settling.append(lambda: _land_before(NOTHING))
