"""``torch.sim``. Its functions have the names and arguments of those in ``torch.cuda``."""

import contextlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

from harness.sim import machine, memory
from harness.sim.generators import default_generator
from harness.sim.machine import device_count, index_of
from harness.sim.streams import Event, Stream, current_stream, default_stream, set_stream, stream

__all__ = [
    "Event",
    "Stream",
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
    return False


def synchronize(device: Any = None) -> None:
    index_of(device)


def is_initialized() -> bool:
    return True


def is_current_stream_capturing() -> bool:
    return False


# On sim there is nothing for these to do, except to refuse a device that does not exist.
init = ipc_collect = empty_cache = reset_accumulated_memory_stats = synchronize


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def current_device() -> int:
    return machine.current_index()


def set_device(device: Any) -> None:
    machine.exchange_index(device if isinstance(device, int) else index_of(device))


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    before = current_device()
    if device is not None:
        set_device(device)
    try:
        yield
    finally:
        set_device(before)


def device_of(tensor: Tensor) -> contextlib.AbstractContextManager[None]:
    return device(tensor.device if tensor.device.type == machine.TYPE else None)


def get_device_properties(device: Any = None) -> Any:
    index_of(device)
    total = psutil.virtual_memory().total
    return types.SimpleNamespace(
        name="Simulated accelerator", major=8, minor=0, total_memory=total, multi_processor_count=1
    )


def get_device_name(device: Any = None) -> str:
    return str(get_device_properties(device).name)


def get_device_capability(device: Any = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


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


# Memory. Nothing is cached or rounded up, so reserved and allocated are both the exact bytes.


def memory_allocated(device: Any = None) -> int:
    return memory.usage[index_of(device)].allocated


def max_memory_allocated(device: Any = None) -> int:
    return memory.usage[index_of(device)].peak


def reset_peak_memory_stats(device: Any = None) -> None:
    memory.usage[index_of(device)].peak = memory_allocated(device)


memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated
reset_max_memory_allocated = reset_peak_memory_stats


def _nested_memory_stats(device: Any = None) -> dict[str, Any]:
    counts = {"all": {"current": memory_allocated(device), "peak": max_memory_allocated(device)}}
    return dict.fromkeys(("allocated_bytes", "active_bytes", "reserved_bytes"), counts)


def memory_stats(device: Any = None) -> dict[str, int]:
    return {"num_alloc_retries": 0, "num_ooms": 0} | {
        f"{kind}.all.{moment}": count
        for kind, pools in _nested_memory_stats(device).items()
        for moment, count in pools["all"].items()
    }


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return "\n".join(f"{name}: {count}" for name, count in memory_stats(device).items())


def mem_get_info(device: Any = None) -> tuple[int, int]:
    total = get_device_properties(device).total_memory
    return total - memory_allocated(device), total


def install() -> None:
    """``torch.accelerator`` asks the C++ device guard, which knows only index 0."""
    vars(torch._C).update(
        _accelerator_getDeviceIndex=current_device,
        _accelerator_setDeviceIndex=set_device,
        _accelerator_exchangeDevice=machine.exchange_index,
        _accelerator_maybeExchangeDevice=machine.exchange_index,
        _accelerator_synchronizeDevice=synchronize,
        _accelerator_getStream=current_stream,
        _accelerator_setStream=set_stream,
        _accelerator_isAllocatorInitialized=is_available,
        _accelerator_emptyCache=empty_cache,
        _accelerator_getDeviceStats=_nested_memory_stats,
        _accelerator_getMemoryInfo=mem_get_info,
        _accelerator_resetPeakStats=reset_peak_memory_stats,
        _accelerator_resetAccumulatedStats=reset_accumulated_memory_stats,
    )
