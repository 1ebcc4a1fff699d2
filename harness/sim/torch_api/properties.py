"""What a simulated device says of itself: the figures of the chosen card."""

import dataclasses
import functools
import uuid

from harness.gpu_models import KIB, MIB, GpuModel
from harness.sim.machine import machine


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """The result of ``torch.cuda.get_device_properties``."""

    name: str
    gcnArchName: str
    major: int
    minor: int
    total_memory: int
    uuid: uuid.UUID
    pci_bus_id: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    L2_cache_size: int
    clock_rate: int  # kHz
    memory_clock_rate: int
    memory_bus_width: int
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    shared_memory_per_block: int = 48 * KIB
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0


def of(device: object = None) -> DeviceProperties:
    return _of_slot(machine.slot_of(machine.index_of(device)), machine.model)


@functools.cache
def _of_slot(slot: int, model: GpuModel) -> DeviceProperties:
    return DeviceProperties(
        name=model.device_name,
        gcnArchName=model.device_name,
        major=model.capability[0],
        minor=model.capability[1],
        total_memory=model.memory,
        uuid=uuid.UUID(int=slot + 1),
        pci_bus_id=slot - machine.driver.slots_of_node.start + 1,
        multi_processor_count=model.processors,
        max_threads_per_multi_processor=model.threads_per_processor,
        shared_memory_per_block_optin=model.shared_kib[0] * KIB,
        shared_memory_per_multiprocessor=model.shared_kib[1] * KIB,
        L2_cache_size=model.l2_mib * MIB,
        clock_rate=model.clock_mhz * 1000,
        memory_clock_rate=model.memory_clock_mhz * 1000,
        memory_bus_width=model.bus_bits,
    )
