"""Pinned CPU memory, for which torch would ask the accelerator's allocator. Here it is a label."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import CPU_KEYS, op_named, register
from harness._util import callers, host_memory
from harness.errors import add_note
from harness.sim.machine import machine
from harness.sim.memory.pinned_counters import PinnedBlock

_LARGE = 2**18
_registered: dict[int, int] = {}  # sizes by address, of what cudaHostRegister has pinned in place
instead_of_empty: list[Callable[..., Tensor | None]] = []  # under shapes_only, for a big tensor


class HostBlock:
    """The memory of one pinned storage, as a launch touches it."""

    history: Any = None  # an observer's own record of it
    was_pending = True  # for all we know, so a copy always looks

    def __init__(self, address: int) -> None:
        self.made_at, self._address = callers.user_site(), address

    def data_ptr(self) -> int:
        return self._address


def block_of(tensor: Tensor) -> HostBlock:
    notes = vars(storage := tensor.untyped_storage())
    block: HostBlock = notes.get("block") or notes.setdefault(
        "block", HostBlock(storage.data_ptr())
    )
    return block


def pin(address: int, nbytes: int) -> None:
    _registered[address] = nbytes


def unpin(address: int) -> None:
    _registered.pop(address, None)


def label(tensor: Tensor) -> Tensor:
    """Pin a new CPU tensor."""
    machine.driver.refuse_if_forked()
    if tensor.layout is not torch.strided:
        return tensor
    if not hasattr(storage := tensor.untyped_storage(), "pinned"):
        vars(storage)["pinned"] = storage.nbytes() and PinnedBlock(storage.nbytes())
    machine.observers.tell("pinned", tensor)
    return tensor


def _allocate(
    op: Any, original: Any, /, *args: Any, pin_memory: bool | None = None, **kwargs: Any
) -> Tensor:
    tensor = instead_of_empty[0](op, pin_memory, args, kwargs) if instead_of_empty else None
    if tensor is None:
        try:
            tensor = original(CPU_KEYS, *args, **kwargs)
        except RuntimeError as error:
            if "can't allocate memory" in str(error):
                add_note(error, host_memory.ADVICE)
            raise
        if tensor.nbytes > _LARGE and not instead_of_empty:
            host_memory.require(tensor.untyped_storage().nbytes())  # whose pages are yet untouched
    return label(tensor) if pin_memory else tensor


def _is_pinned(tensor: Tensor, device: object = None) -> bool:
    storage = tensor.untyped_storage()
    return hasattr(storage, "pinned") or any(
        0 <= storage.data_ptr() - start < nbytes for start, nbytes in tuple(_registered.items())
    )


def install() -> None:
    for name in ("aten::empty.memory_format", "aten::empty_strided"):
        original = torch.library.get_kernel(op_named(name), "CPU").call_boxed
        register(name, "CPU", functools.partial(_allocate, op_named(name), original))
    register("aten::_pin_memory", "CPU", lambda tensor, device=None: label(tensor.clone()))
    register("aten::is_pinned", "CPU", _is_pinned)
