"""The storage methods that need an allocator, which the simulator lacks."""

from typing import Any

import torch
from torch import UntypedStorage

from harness._util.patching import wrap
from harness.sim.machine import machine
from harness.sim.memory import storages, values


def _new(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    if device is None or (target := machine.resolve(torch.device(device))).type != "cuda":
        if device is not None:
            kwargs["device"] = device
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return torch.tensor(args[0], dtype=torch.uint8, device=target).untyped_storage()
    return storages.new_storage(args[0] if args else 0, target)


def install() -> None:
    UntypedStorage.__new__ = staticmethod(_new)  # type: ignore[method-assign]

    @wrap(UntypedStorage, "resize_")
    def resize(original: Any, storage: UntypedStorage, nbytes: int) -> Any:
        if storage.device.type != "cuda":
            is_done = hasattr(storage, "pages") and values.resize(storage, nbytes, torch.float32)
            return storage if is_done else original(storage, nbytes)
        storages.resize(storage, nbytes)
        return storage

    @wrap(UntypedStorage, "_write_file")
    def write_file(original: Any, storage: UntypedStorage, /, *args: Any) -> Any:
        """Pickle through a copy. C++ would read a bare address, which the race check misses."""
        is_ours = storage.device.type == "cuda"
        return original(storage.cpu() if is_ours else storage, *args)

    @wrap(UntypedStorage, "resizable")
    def resizable(original: Any, storage: UntypedStorage) -> Any:
        return storage.device.type == "cuda" or hasattr(storage, "pages") or original(storage)

    @wrap(UntypedStorage, "new")
    def new(original: Any, storage: UntypedStorage) -> Any:
        if storage.device.type != "cuda":
            return original(storage)
        return storages.new_storage(0, storage.device)
