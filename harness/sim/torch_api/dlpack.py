"""A tensor that comes back through DLPack lies on the storage that it left from.

torch would give it a storage of its own at the same address, and races on it would go unseen.
"""

import weakref
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage

from harness._util.patching import wrap
from harness.sim.memory import storages

_exported = weakref.WeakValueDictionary[int, UntypedStorage]()  # by the tensor's address


def _export(original: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    capsule = original(tensor, *args, **kwargs)
    if tensor.device.type == "cuda":
        _exported[tensor.data_ptr()] = tensor.untyped_storage()
    return capsule


def _import(original: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    tensor: Tensor = original(*args, **kwargs)
    if (storage := _exported.get(tensor.data_ptr())) is not None and tensor.numel():
        offset, rest = divmod(tensor.data_ptr() - storage.data_ptr(), tensor.itemsize)
        if storage.device == tensor.device and not rest and offset >= 0:
            storages.set_storage(tensor, storage, offset, tensor.shape, tensor.stride())
    return tensor


def install() -> None:
    for owner in (torch, torch.utils.dlpack):
        wrap(owner, "to_dlpack")(_export)
    wrap(Tensor, "__dlpack__")(_export)
    wrap(torch._C, "_from_dlpack")(_import)
