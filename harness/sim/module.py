"""``torch.sim``. Its functions have the names and arguments of those in ``torch.cuda``."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from harness.sim import machine, usage
from harness.sim.generators import default_generator
from harness.sim.machine import device_count, index_of
from harness.sim.streams import Event, Stream, current_stream, default_stream, set_stream, stream
from harness.sim.torch_cuda import bindings, properties, statistics

__all__ = [
    "Event",
    "Stream",
    "can_device_access_peer",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "synchronize",
]

# Activation checkpointing saves a device's random state only if this is set.
_initialized = True


def is_available() -> bool:
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return machine.is_forked


def is_initialized() -> bool:
    return not machine.is_forked


def is_current_stream_capturing() -> bool:
    return False


# On sim there is nothing for these to do, except to refuse a device that does not exist.
init = ipc_collect = synchronize = bindings.synchronize
can_device_access_peer = bindings.can_access_peer


def empty_cache() -> None:
    pass


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def current_device() -> int:
    return machine.current_index()


def set_device(device: Any) -> None:
    machine.exchange_index(device if isinstance(device, int) else index_of(device))


class device(contextlib.ContextDecorator):
    """Makes a device current for a block. None or a negative index leaves it as it is."""

    def __init__(self, device: Any) -> None:
        self.idx = device if isinstance(device, int) else -1 if device is None else index_of(device)
        self._before: list[int] = []

    def __enter__(self) -> None:
        self._before.append(machine.exchange_index(self.idx))

    def __exit__(self, *details: object) -> None:
        machine.exchange_index(self._before.pop())


def device_of(tensor: Tensor) -> device:
    return device(tensor.device if tensor.device.type == machine.TYPE else None)


def get_device_properties(device: Any = None) -> properties.DeviceProperties:
    return properties.of(device)


def get_device_name(device: Any = None) -> str:
    return properties.of(device).name


def get_device_capability(device: Any = None) -> tuple[int, int]:
    return properties.of(device).major, properties.of(device).minor


# Random numbers


def manual_seed(seed: int) -> None:
    default_generator(current_device()).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        default_generator(index).manual_seed(seed)


def seed() -> None:
    default_generator(current_device()).seed()


def seed_all() -> None:
    manual_seed_all(default_generator(current_device()).seed())


def initial_seed() -> int:
    return default_generator(current_device()).initial_seed()


def get_rng_state(device: Any = None) -> Tensor:
    return default_generator(index_of(device)).get_state()


def set_rng_state(new_state: Tensor, device: Any = None) -> None:
    default_generator(index_of(device)).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


# Memory


def memory_allocated(device: Any = None) -> int:
    return usage.by_device[index_of(device)].allocated


def max_memory_allocated(device: Any = None) -> int:
    return usage.by_device[index_of(device)].peak


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated
reset_peak_memory_stats = statistics.reset_peaks
reset_accumulated_memory_stats = statistics.reset_totals
memory_stats_as_nested_dict = statistics.nested
mem_get_info = statistics.free_and_total
_format_summary = torch.cuda.memory_summary  # torch's own, which reads the counters by name


def reset_max_memory_allocated(device: Any = None) -> None:
    torch.cuda.reset_peak_memory_stats(device)  # by the name that watch_memory watches


def memory_stats(device: Any = None) -> dict[str, int]:
    return torch.accelerator.memory_stats(index_of(device))


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return _format_summary(index_of(device), abbreviated)
