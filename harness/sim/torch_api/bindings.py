"""The C++ functions under ``torch.cuda`` and ``torch.accelerator``, answered by the simulator."""

import enum
import itertools
import threading
import types
from typing import Any

import torch

from harness.sim.machine import captures, machine
from harness.sim.machine.clocks import Event
from harness.sim.memory import pinning, usage
from harness.sim.nccl import communicators
from harness.sim.ops import generators
from harness.sim.torch_api import properties, statistics, streams

# What the kernels take, for torch.accelerator.get_device_capability.
_DTYPES = """
    bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128
"""


def _nothing(*args: Any) -> None:
    """Do nothing, for what has no effect where every op has already finished."""


def synchronize(device: Any = None) -> None:
    machine.driver.refuse_if_forked()
    usage.by_device[index := machine.index_of(device)].make_context()
    machine.announce_sync("synchronize", is_for_stream=False)
    captures.refuse_host_wait(work := machine.devices[index].clock())
    machine.observers.tell("device_synchronizing", index)  # first, so a hang shows in the ledger
    communicators.finish_on(index)
    machine.synchronize(Event(work))


def current_index() -> int:
    """Return the current device. Dynamo folds this plain function into a constant."""
    return machine.current_index()


def _exchange_device(index: int) -> int:
    return machine.exchange_index(index) if index >= 0 else -1


def _maybe_exchange_device(index: int) -> int:
    """Exchange the device, in a function of its own, as Dynamo has a rule for each."""
    return _exchange_device(index)


def _set_device(index: int) -> None:
    if index >= 0:
        machine.exchange_index(index)
        usage.by_device[index].make_context()


def _identify(stream: streams.Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    streams.set_stream(streams.with_id(stream_id, device_index))


def can_access_peer(device: Any, peer_device: Any) -> bool:
    return machine.index_of(device) != machine.index_of(peer_device)


class _Nvtx(threading.local):
    """NVTX with no profiler attached: it only counts how deep a thread's ranges are."""

    _depth = 0
    _ids = itertools.count(1)
    markA = rangeEnd = deviceRangeStart = deviceRangeEnd = staticmethod(_nothing)

    def rangePushA(self, message: str) -> int:
        self._depth += 1
        return self._depth - 1

    def rangePop(self) -> int:
        if not self._depth:
            return -1
        self._depth -= 1
        return self._depth

    def rangeStartA(self, message: str) -> int:
        return next(self._ids)


class _Status(enum.IntEnum):
    success = 0


def _succeeding(action: Any) -> Any:
    return lambda *args: action(*args) or _Status.success


_RUNTIME = types.SimpleNamespace(
    cudaError=_Status,
    cudaGetErrorString=lambda status: "no error",
    cudaMemGetInfo=statistics.free_and_total,
    cudaProfilerStart=_succeeding(_nothing),
    cudaProfilerStop=_succeeding(_nothing),
    cudaHostRegister=_succeeding(lambda address, nbytes, flags: pinning.pin(address, nbytes)),
    cudaHostUnregister=_succeeding(pinning.unpin),
)
_CUDA = {
    "getDevice": current_index,
    "setDevice": _set_device,
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _maybe_exchange_device,
    "canDeviceAccessPeer": can_access_peer,
    "synchronize": synchronize,
    "sleep": _nothing,
    "ipc_collect": _nothing,
    "getCurrentStream": lambda index: _identify(streams.current_stream(index)),
    "getCurrentRawStream": lambda index: streams.current_stream(index).native_handle,
    "getDefaultStream": lambda index: _identify(streams.default_stream(index)),
    "getStreamFromExternal": lambda handle, index: _identify(streams.ExternalStream(handle, index)),
    "setStream": _set_stream,
    "get_sync_debug_mode": machine.sync_debug_mode.get,
    "set_sync_debug_mode": machine.sync_debug_mode.set,
    "tunableop_is_enabled": lambda: False,
}
# torch would ask the C++ device guard for these, which knows only device 0 and stream 0.
_ACCELERATOR = {
    "getDeviceIndex": current_index,
    "setDeviceIndex": _set_device,
    "exchangeDevice": machine.exchange_index,
    "maybeExchangeDevice": machine.exchange_index,
    "getDeviceCapability": lambda index: {
        "supported_dtypes": {getattr(torch, name) for name in _DTYPES.split()}
    },
    "getDefaultGenerator": lambda index: generators.default_generator(machine.index_of(index)),
    "synchronizeDevice": synchronize,
    "getStream": streams.current_stream,
    "setStream": streams.set_stream,
}


def install() -> None:
    vars(torch._C).update({f"_cuda_{name}": each for name, each in _CUDA.items()})
    vars(torch._C).update({f"_accelerator_{name}": each for name, each in _ACCELERATOR.items()})
    # torch copied these out of its C++ module when it was imported.
    vars(torch.cuda).update(
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_maybe_exchange_device,
        _get_device_properties=properties.of,
        _CudaDeviceProperties=properties.DeviceProperties,
        _cudart=_RUNTIME,
        default_generators=generators.default_generators(),
    )
    vars(torch.cuda.nvtx)["_nvtx"] = _Nvtx()
