"""A stand-in for NVML's C library, under the user's own ``pynvml``.

Each method gets what ``pynvml`` passes through ctypes, and returns NVML's status or None for
success. What it lacks, such as sensors, is "not supported", as on some real cards.
"""

import ctypes
import re
from collections.abc import Callable
from typing import Any

from harness.cli.monitors import CUDA_VERSION, DRIVER_VERSION, bus_id
from harness.cli.settings import Settings
from harness.sim.kind import gpu_names

_INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND, _INSUFFICIENT_SIZE = 2, 3, 6, 7


def install(pynvml: Any, variable: str) -> None:
    pynvml.nvmlLib = _Library(Settings.inherited(variable))


def _index(handle: Any) -> int:
    return (ctypes.cast(handle, ctypes.c_void_p).value or 0) - 1


class _Library:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._names = settings, gpu_names(settings.slots)

    def __getattr__(self, name: str) -> Callable[..., int]:
        method = vars(_Library).get(re.sub(r"^nvml|_v\d$", "", name))
        return lambda *args: _NOT_SUPPORTED if method is None else method(self, *args) or 0

    def Init(self, *flags: object) -> None:
        pass

    InitWithFlags = Shutdown = Init

    def SystemGetDriverVersion(self, text: Any, size: object) -> None:
        text.value = DRIVER_VERSION.encode()

    def SystemGetCudaDriverVersion(self, version: Any) -> None:
        version._obj.value = CUDA_VERSION[0] * 1000 + CUDA_VERSION[1] * 10

    def DeviceGetCount(self, count: Any) -> None:
        count._obj.value = len(self._names)

    def DeviceGetHandleByIndex(self, index: Any, handle: Any) -> int | None:
        if index.value >= len(self._names):
            return _INVALID_ARGUMENT
        ctypes.c_void_p.from_buffer(handle._obj).value = index.value + 1
        return None

    def DeviceGetHandleByUUID(self, name: Any, handle: Any) -> int | None:
        return self._find(self._names, name, handle)

    def DeviceGetHandleByPciBusId(self, name: Any, handle: Any) -> int | None:
        return self._find([*map(bus_id, range(len(self._names)))], name, handle)

    def _find(self, names: list[str], name: Any, handle: Any) -> int | None:
        for index, each in enumerate(names):
            if each.lower().endswith(name.value.decode().lower()):
                return self.DeviceGetHandleByIndex(ctypes.c_uint(index), handle)
        return _NOT_FOUND

    def DeviceGetIndex(self, handle: Any, index: Any) -> None:
        index._obj.value = _index(handle)

    DeviceGetMinorNumber = DeviceGetIndex

    def DeviceGetName(self, handle: Any, text: Any, size: object) -> None:
        text.value = self._settings.gpu.device_name.encode()

    def DeviceGetUUID(self, handle: Any, text: Any, size: object) -> None:
        text.value = self._names[_index(handle)].encode()

    def DeviceGetPciInfo(self, handle: Any, info: Any) -> None:
        info._obj.bus, info._obj.busId = _index(handle) + 1, bus_id(_index(handle)).encode()

    def DeviceGetCudaComputeCapability(self, handle: Any, major: Any, minor: Any) -> None:
        major._obj.value, minor._obj.value = self._settings.gpu.capability

    def DeviceGetMemoryInfo(self, handle: Any, info: Any) -> None:
        memory = info._obj
        memory.total = self._settings.gpu.memory
        memory.used = self._settings.shared_gpus().used(self._settings.slots[_index(handle)])
        memory.free = max(0, memory.total - memory.used)

    def DeviceGetComputeRunningProcesses(self, handle: Any, count: Any, found: Any) -> int | None:
        holders = self._settings.shared_gpus().holders(self._settings.slots[_index(handle)])
        room, count._obj.value = count._obj.value, len(holders)
        if len(holders) > room:
            return _INSUFFICIENT_SIZE
        for at, holder in enumerate(holders):
            found[at].pid, found[at].usedGpuMemory = holder.pid, holder.nbytes
        return None

    def DeviceGetGraphicsRunningProcesses(self, handle: Any, count: Any, found: Any) -> None:
        count._obj.value = 0
