"""The simulated machine: its devices, and which one is current."""

import threading
from typing import Any

import torch

from harness._util import callers

CPU = torch.device("cpu")
TYPE = "sim"  # what torch calls the simulated devices: "cuda" in a simcuda rank
_count = 0
_own_index = 0


class _Current(threading.local):
    def __init__(self) -> None:
        self.index: int | None = None


_current = _Current()


def set_up(own_index: int, count: int, device_type: str) -> None:
    global _own_index, _count, TYPE
    _own_index, _count, TYPE = own_index, count, device_type


def device_count() -> int:
    return _count


def own_device() -> torch.device:
    return torch.device(TYPE, _own_index)


def current_index() -> int:
    return _own_index if _current.index is None else _current.index


def exchange_index(index: int) -> int:
    """Make ``index`` current, unless it is negative, and return the index that was."""
    before = current_index()
    if index >= 0:
        _current.index = index_of(index)
    return before


def index_of(device: Any = None) -> int:
    """The index that an argument of a ``torch.cuda`` function stands for."""
    if device is None:
        return current_index()
    if not isinstance(device, int):
        parsed = torch.device(device)
        if parsed.type not in (TYPE, "cuda"):
            raise ValueError(f"Expected a sim or cuda device, but got: {device}")
        return index_of(parsed.index)
    if not 0 <= device < _count:
        raise RuntimeError(
            f"invalid device ordinal: there is no {TYPE}:{device}. The simulated machine has one "
            f"device for each rank, {_count} in all. Asked for at {where()}."
        )
    return device


def resolve(device: torch.device) -> torch.device:
    """``sim``, ``cuda`` and ``cuda:1`` become one sim device. Other kinds stay as they are."""
    if device.type in (TYPE, "cuda"):
        return torch.device(TYPE, index_of(device.index))
    return device


def rename(name: Any) -> Any:
    """Swap cuda for sim in a device or its name. Anything else passes through."""
    if isinstance(name, str) and name.partition(":")[0] == "cuda":
        return TYPE + name.removeprefix("cuda")
    if isinstance(name, torch.device) and name.type == "cuda":
        return torch.device(TYPE, name.index)
    return name


def where() -> str:
    return callers.describe(callers.user_line())
