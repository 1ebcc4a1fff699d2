"""The simulated machine: its devices, and which one is current in each thread of this process."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from harness import devices
from harness._util import callers

Error = TypeVar("Error", bound=BaseException)

CPU = torch.device("cpu")
NAME = "sim"  # the kind of device, for messages: "sim" or "simcuda"
TYPE = "sim"  # what torch calls the simulated devices: "cuda" in a simcuda rank
is_forked = False  # whether this process was forked from one that had started the machine
fault_observers: list[Callable[[BaseException], None]] = []
_count = 0
_slots: Sequence[int] = ()  # where each of this process's devices is in the machine
_find_slots: Callable[[], Sequence[int]] | None = None  # until the driver has started
_awaits_init = False  # whether torch.cuda has yet to count as initialised
_own_index = 0
_first_index = 0  # where a thread starts


class _Current(threading.local):
    index: int | None = None
    update: Callable[[], None] | None = None  # may change the index, each time before it is read


_current = _Current()


def set_up(name: str, device_type: str, *, count: int, own_index: int, first_index: int) -> None:
    global NAME, TYPE, _count, _slots, _own_index, _first_index
    NAME, TYPE = name, device_type
    _count, _slots, _own_index, _first_index = count, range(count), own_index, first_index
    os.register_at_fork(after_in_child=_note_fork)


def start_at_first_use(find_slots: Callable[[], Sequence[int]]) -> None:
    """As CUDA does. Until then the process may fork, and choose which devices it sees."""
    global _find_slots, _awaits_init
    _find_slots, _awaits_init = find_slots, True


def start_driver() -> int:
    """Count the devices as CUDA's runtime does. That fixes which are visible, and spoils forks."""
    global _count, _slots, _find_slots
    if (find_slots := _find_slots) is not None:
        _slots, _find_slots = find_slots(), None
        _count = len(_slots)
    return _count


def start() -> None:
    global _awaits_init
    if not start_driver():
        raise RuntimeError("No CUDA GPUs are available")
    _awaits_init = False


@contextlib.contextmanager
def without_init() -> Iterator[None]:
    """Use the devices as torch's C++ does, which leaves ``torch.cuda.is_initialized()`` alone."""
    global _awaits_init
    before = _awaits_init
    start()
    try:
        yield
    finally:
        _awaits_init = before


def _note_fork() -> None:
    global is_forked
    is_forked = _find_slots is None


def refuse_if_forked() -> None:
    if is_forked:
        raise RuntimeError(
            f"Cannot re-initialize CUDA in forked subprocess: like a GPU, {NAME} cannot be used in "
            "a process forked from one that has used it, if only for torch.cuda.is_available(). "
            "Use the 'spawn' start method. Keep a DataLoader's dataset and collate_fn on the CPU, "
            f"and move each batch in the rank itself. Used at {where()}."
        )


def device_count() -> int:
    find_slots = _find_slots
    return _count if find_slots is None else len(find_slots())


def slot_of(index: int) -> int:
    """The number that every process has for this device, whichever devices it sees."""
    return _slots[index_of(index)]


def own_device() -> torch.device:
    """The rank's ``world.device``. Its code is free to use another."""
    return torch.device(TYPE, _own_index)


def current_index() -> int:
    if _current.update is not None:
        _current.update()
    index = _current.index
    return _first_index if index is None else index


def exchange_index(index: int) -> int:
    """Make ``index`` current, unless it is negative, and return the index that was."""
    before = current_index()
    if index >= 0:
        refuse_if_forked()
        _current.index = index_of(index)
    return before


@contextlib.contextmanager
def using(index: int) -> Iterator[None]:
    """Make ``index`` current for the block. A negative one leaves the device as it is."""
    before = exchange_index(index)
    try:
        yield
    finally:
        _current.index = before


@contextlib.contextmanager
def following(changed: Callable[[], int | None]) -> Iterator[None]:
    """In the block, ask ``changed`` for a new current device whenever the device is needed."""

    def update() -> None:
        if (index := changed()) is not None:
            _current.index = index

    before, _current.update = _current.update, update
    try:
        yield
    finally:
        _current.update = before


def index_of(device: Any = None) -> int:
    """The index that an argument of a ``torch.cuda`` function stands for."""
    if _awaits_init:
        torch.cuda.init()  # which calls start
    if device is None:
        return current_index()
    if isinstance(device, str | torch.device):
        parsed = torch.device(device)
        if parsed.type not in (TYPE, "cuda"):
            expected = "cuda" if TYPE == "cuda" else f"{TYPE} or cuda"
            raise ValueError(f"Expected a {expected} device, but got: {device}")
        return index_of(parsed.index)
    index = int(getattr(device, "idx", device))  # torch.cuda.device(1) also names a device
    if not 0 <= index < _count:
        reason = f"The {NAME} machine has one device for each rank, {_count} in all"
        if devices.is_under_harness_sim():
            reason = f"--gpus and CUDA_VISIBLE_DEVICES give this process {_count} in all"
        raise RuntimeError(
            f"invalid device ordinal: there is no {TYPE}:{index}. {reason}. Asked for at {where()}."
        )
    return index


def resolve(device: torch.device) -> torch.device:
    """``sim``, ``cuda`` and ``cuda:1`` become one simulated device. Others stay as they are."""
    if device.type in (TYPE, "cuda"):
        return torch.device(TYPE, index_of(device.index))
    return device


def rename(name: Any) -> Any:
    """Swap cuda for ``TYPE`` in a device or its name. Anything else passes through."""
    if isinstance(name, str) and name.partition(":")[0] == "cuda":
        return TYPE + name.removeprefix("cuda")
    if isinstance(name, torch.device) and name.type == "cuda":
        return torch.device(TYPE, name.index)
    return name


def where() -> str:
    return callers.describe(callers.user_line())


def fault(error: Error) -> Error:
    """For a bug of the program's, about to be raised. It counts even if the program drops it."""
    for observer in fault_observers:
        observer(error)
    return error


def refusal(what: str, lacks: str, advice: str) -> NotImplementedError:
    """The error for a part of CUDA that is not simulated."""
    return NotImplementedError(
        f"{what} cannot run on {NAME}, which has no {lacks}. {advice}, or run this test with "
        f"device='cuda'. Called at {where()}."
    )
