"""The C++ functions under ``torch.cuda.memory``, answered by the simulated allocator."""

import itertools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from harness.sim.machine import machine
from harness.sim.machine.clocks import Stream
from harness.sim.memory import pinned_counters, snapshots, storages, usage
from harness.sim.memory.allocator import PrivatePool
from harness.sim.memory.blocks import DEFAULT_POOL, Pool, PoolId
from harness.sim.ops import workspaces

_LISTS_POOLS = torch.__version__ >= "2.13"  # an older memory_stats() fails on their keys
_raw_allocations: dict[int, torch.UntypedStorage] = {}
_pool_numbers = itertools.count(1)
_out_of_memory_observers: list[Callable[[int, int, int, int], None]] = []


def _usage(device: Any) -> usage.Usage:
    return usage.by_device[machine.index_of(device)]


def _all() -> tuple[usage.Usage, ...]:
    return tuple(usage.by_device.values())


def nested(device: Any = None) -> dict[str, Any]:
    with _usage(device).locked() as allocator:
        stats = {**allocator.counters.as_dict(), **allocator.events}
        stats["max_split_size"] = usage.current_settings().max_split_size_shown
        if _LISTS_POOLS:
            stats["reserved_bytes_by_private_pools"] = {
                pool_id: pool.counters.as_dict()["reserved_bytes"]
                for pool_id, pool in allocator.private_pools.items()
            }
        return stats


def reset_peaks(device: Any = None) -> None:
    with _usage(device).locked() as allocator:
        for each in allocator.all_counters():
            each.reset_peaks()


def reset_totals(device: Any = None) -> None:
    with _usage(device).locked() as allocator:
        allocator.events = dict.fromkeys(allocator.events, 0)
        for each in allocator.all_counters():
            each.reset_totals()


def free_and_total(device: Any = None) -> tuple[int, int]:
    _usage(device).make_context()
    return max(0, machine.model.memory - _memory_used(device)), machine.model.memory


def _memory_used(device: Any = None) -> int:
    return sum(each.nbytes for each in _usage(device).holders())


def _list_processes(device: Any = None) -> str:
    lines = [
        f"process {each.pid:>10d} uses {each.nbytes / 2**20:>12.3f} MB GPU memory"
        for each in _usage(device).holders()
    ]
    return "\n".join([f"GPU:{_usage(device).slot}", *(lines or ["no processes are running"])])


def _get_fraction(device: Any = None) -> float:
    fraction = _usage(device).fraction
    return usage.current_settings().per_process_memory_fraction if fraction is None else fraction


def empty_cache() -> None:
    for each in _all():
        each.empty_cache()


def clear_workspaces() -> None:
    for each in _all():
        each.clear_workspaces()


def _allocate_raw(nbytes: int, stream: int) -> int:
    storage = storages.new_storage(nbytes, torch.device("cuda", machine.current_index()))
    _raw_allocations[storage.data_ptr()] = storage
    return storage.data_ptr()


def _free_raw(address: int) -> None:
    if _raw_allocations.pop(address, None) is None and address:
        raise RuntimeError(f"invalid device pointer: {address:#x}")


def new_pool_id() -> PoolId:
    return 0, next(_pool_numbers)


class MemPool:
    """``torch.cuda.MemPool``: segments apart from the usual ones, which it keeps while it lives."""

    allocator_device = None  # of a pluggable allocator

    def __init__(self, allocator: Any = None, use_on_oom: bool = False, no_split: bool = False):
        self.allocator, self.id = allocator, new_pool_id()
        self._usage = _usage(None)
        with self._usage.locked() as own:
            own.private_pools[self.id] = PrivatePool(use_on_oom, no_split)
            own.private_pools[self.id].users += 1

    def use_count(self) -> int:
        return self._usage.allocator.private_pools[self.id].users

    def snapshot(self, include_traces: bool = True) -> Any:
        return snapshots.take(self.id, include_traces)["segments"]

    def __del__(self) -> None:
        if hasattr(self, "_usage"):
            release_pool(self._usage.index, self.id)
            self._usage.empty_cache_soon(self.id)


def _begin_pool(index: int, pool_id: PoolId) -> None:
    with (used := _usage(index)).locked() as allocator:
        if any(pool_id in each for each in used.pools.values()):
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        allocator.private_pools[pool_id].users += 1
        used.pools.setdefault(threading.get_ident(), []).append(pool_id)


def _end_pool(index: int, pool_id: PoolId) -> None:
    used = _usage(index)
    own = used.pools.get(threading.get_ident(), [])
    if pool_id not in own:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    own.remove(pool_id)
    if not own:
        del used.pools[threading.get_ident()]


def release_pool(index: int, pool_id: PoolId) -> None:
    usage.by_device[index].allocator.private_pools[pool_id].users -= 1


def _snapshot(request: tuple[Any, ...] | None = None) -> dict[str, Any]:
    pool_id = None if request is None or request[:2] == DEFAULT_POOL else request[:2]
    return snapshots.take(pool_id, all((request or ())[2:]))


def _record_history_legacy(
    enabled: bool, has_context: bool, entries: int, traces_context: bool, _: bool, *rest: Any
) -> None:
    context = ("alloc" if traces_context else "state") if has_context else None
    snapshots.record_history("all" if enabled else None, context, "python", entries, *rest)


def _refusing(used: usage.Usage, nbytes: int, stream: Stream) -> None:
    """As an observer: note a failed allocation in the history, and tell torch's own observers."""
    allocator, (free, total) = used.allocator, free_and_total(used.index)
    if allocator.record is not None:
        pool = Pool(DEFAULT_POOL, stream, False)
        allocator.record("oom", free, allocator.settings.rounded(nbytes), pool)
    for observer in _out_of_memory_observers:
        observer(used.index, allocator.segment_size(nbytes), allocator.limit or total, free)


_CUDA = {
    "emptyCache": empty_cache,
    "memoryStats": nested,
    "resetPeakMemoryStats": reset_peaks,
    "resetAccumulatedMemoryStats": reset_totals,
    "getMemoryFraction": _get_fraction,
    "setMemoryFraction": lambda fraction, device=None: _usage(device).set_fraction(fraction),
    "getAllocatorBackend": lambda: "native",
    "cudaCachingAllocator_raw_alloc": _allocate_raw,
    "cudaCachingAllocator_raw_delete": _free_raw,
    "cudaCachingAllocator_enable": lambda is_on: None,
    "cudaCachingAllocator_is_enabled": lambda: True,
    "cudaCachingAllocator_set_allocator_settings": usage.change_settings,
    "beginAllocateCurrentThreadToPool": _begin_pool,
    "endAllocateToPool": _end_pool,
    "releasePool": release_pool,
    "clearCublasWorkspaces": clear_workspaces,
    "getCublasWorkspaceSize": workspaces.cublas_size,
    "setCublasWorkspaceSize": lambda nbytes: setattr(workspaces, "chosen_size", nbytes),
    "resetCublasWorkspaceSize": lambda: setattr(workspaces, "chosen_size", None),
    "memorySnapshot": _snapshot,
    "record_memory_history": snapshots.record_history,
    "record_memory_history_legacy": _record_history_legacy,
    "isHistoryEnabled": lambda: snapshots.history.is_on,
    "getMemoryMetadata": lambda: snapshots.history.metadata,
    "setMemoryMetadata": lambda text: setattr(snapshots.history, "metadata", text),
    "attach_out_of_memory_observer": _out_of_memory_observers.append,
    "hostMemoryStats": pinned_counters.nested,
    "resetPeakHostMemoryStats": pinned_counters.reset_peaks,
    "resetAccumulatedHostMemoryStats": pinned_counters.reset_totals,
}
_ACCELERATOR = {
    "isAllocatorInitialized": lambda: True,
    "emptyCache": empty_cache,
    "emptyHostCache": pinned_counters.empty_cache,
    "getDeviceStats": nested,
    "getMemoryInfo": free_and_total,
    "resetPeakStats": reset_peaks,
    "resetAccumulatedStats": reset_totals,
    "getAllocatorSettings": lambda: usage.current_settings().text,
    "setAllocatorSettings": usage.change_settings,
}


def reset() -> None:
    """Between tests: undo what a test has set."""
    workspaces.chosen_size = None
    _out_of_memory_observers.clear()
    snapshots.reset()
    usage.reset()


def install() -> None:
    functions = {f"_cuda_{name}": each for name, each in _CUDA.items()}
    vars(torch._C).update(functions, _host_emptyCache=pinned_counters.empty_cache)
    vars(torch._C).update({f"_accelerator_{name}": each for name, each in _ACCELERATOR.items()})
    # torch copied some out of its C++ module when it was imported, and has others from NVML.
    memory = vars(torch.cuda.memory)
    memory.update({name: each for name, each in functions.items() if name in memory})
    for names in (memory, vars(torch.cuda)):
        names.update(MemPool=MemPool, list_gpu_processes=_list_processes)
    vars(torch.cuda)["device_memory_used"] = _memory_used
    machine.observers.add(SimpleNamespace(refusing=_refusing))
