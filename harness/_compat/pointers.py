"""Storages that point at memory they do not own, and other changes to torch's C++ objects."""

import ctypes
import functools
from typing import Any

import torch

from harness._compat.autograd import unobserved

point_at: Any = torch._C._construct_storage_from_data_pointer


def repoint(storage: Any, address: int, nbytes: int) -> None:
    """In place, so that every tensor on ``storage`` follows."""
    if hasattr(storage, "_swap_data_ptr_"):
        # It swaps only equal sizes or empty storages, hence the step through an empty one.
        storage._swap_data_ptr_(point_at(0, storage.device, 0))
        storage._swap_data_ptr_(point_at(address, storage.device, nbytes))
    else:
        words = _words_of(storage)
        address_word, size_word = _locate_fields()
        words[address_word], words[size_word] = address, nbytes


def divert(storage: Any, address: int) -> None:
    """Like ``repoint``, but it keeps its allocator, and its old memory until it would free that."""
    _words_of(storage)[_locate_fields()[0]] = address


def add_dispatch_keys(tensor: torch.Tensor, keys: Any) -> None:
    """In place, which torch has no call for. Later views of the tensor inherit them."""
    ctypes.c_uint64.from_address(tensor._cdata + _locate_keys()).value |= keys.raw_repr()


@functools.cache
def _locate_keys() -> int:
    with unobserved():
        probe = torch.empty(0, device="cpu")
    keys = torch._C._dispatch_keys(probe).raw_repr()
    for offset in range(0, 256, 8):  # one by one, since the object ends with them
        if ctypes.c_uint64.from_address(probe._cdata + offset).value == keys:
            return offset
    raise RuntimeError(f"The simulator cannot pin memory on torch {torch.__version__}.")


def _words_of(storage: Any) -> Any:
    return (ctypes.c_uint64 * 10).from_address(storage._cdata)


@functools.cache
def _locate_fields() -> tuple[int, int]:
    """torch 2.11 has no call for this, so find both fields of its C++ object by their values."""
    address, nbytes = 0x5EED0001, 0x5EED0002
    probe = point_at(address, torch.device("cpu"), nbytes)
    words = list(_words_of(probe))
    if words.count(address) != 1 or words.count(nbytes) != 1:
        raise RuntimeError(f"The simulator cannot resize storages on torch {torch.__version__}.")
    return words.index(address), words.index(nbytes)
