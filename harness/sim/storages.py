"""The storage methods that need an allocator, which sim lacks: creating, resizing and loading."""

from typing import Any

import torch
from torch import UntypedStorage

from harness._util.patching import wrap
from harness.sim import machine, memory


def _new(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    if device is None or (target := machine.resolve(torch.device(device))).type != machine.TYPE:
        if device is not None:
            kwargs["device"] = device
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return torch.tensor(args[0], dtype=torch.uint8, device=target).untyped_storage()
    return memory.new_storage(args[0] if args else 0, target)


def _restore(storage: Any, location: str) -> Any:
    if location.partition(":")[0] not in (machine.TYPE, "cuda"):
        return None
    target = machine.resolve(torch.device(location))
    return memory.new_storage(storage.nbytes(), target).copy_(storage)


def install() -> None:
    UntypedStorage.__new__ = staticmethod(_new)  # type: ignore[method-assign]

    @wrap(UntypedStorage, "resize_")
    def resize(original: Any, storage: UntypedStorage, nbytes: int) -> Any:
        if storage.device.type != machine.TYPE:
            return original(storage, nbytes)
        memory.resize(storage, nbytes)
        return storage

    @wrap(UntypedStorage, "resizable")
    def resizable(original: Any, storage: UntypedStorage) -> Any:
        return storage.device.type == machine.TYPE or original(storage)

    @wrap(UntypedStorage, "new")
    def new(original: Any, storage: UntypedStorage) -> Any:
        if storage.device.type != machine.TYPE:
            return original(storage)
        return memory.new_storage(0, storage.device)

    @wrap(torch.serialization, "_get_restore_location")
    def restore_location(original: Any, map_location: Any) -> Any:
        if isinstance(map_location, dict):  # what was saved from "cuda:0" is tagged "sim:0"
            map_location = map_location | {machine.rename(k): v for k, v in map_location.items()}
        return original(map_location)

    # Ahead of torch's own handler for "cuda", which has priority 20.
    torch.serialization.register_package(11, lambda storage: None, _restore)
