"""What a simulated device says of itself: the figures of an A100, with the memory asked for."""

import dataclasses
import functools
import uuid

import psutil

from harness.sim.machine import machine
from harness.sim.memory import usage


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """The result of ``torch.cuda.get_device_properties``."""

    total_memory: int
    uuid: uuid.UUID
    pci_bus_id: int
    name: str = "Simulated accelerator"
    gcnArchName: str = "Simulated accelerator"
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    shared_memory_per_block: int = 48 * 1024
    shared_memory_per_block_optin: int = 163 * 1024
    shared_memory_per_multiprocessor: int = 164 * 1024
    L2_cache_size: int = 40 * 1024 * 1024
    clock_rate: int = 1_410_000  # kHz
    memory_clock_rate: int = 1_593_000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0


def of(device: object = None) -> DeviceProperties:
    return _of_slot(machine.slot_of(machine.index_of(device)), usage.capacity)


@functools.cache
def _of_slot(slot: int, capacity: int | None) -> DeviceProperties:
    total = capacity or psutil.virtual_memory().total
    return DeviceProperties(total, uuid.UUID(int=slot + 1), slot + 1)
