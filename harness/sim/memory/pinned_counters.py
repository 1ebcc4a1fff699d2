"""The counters of torch's allocator for pinned memory, which caches blocks of powers of two."""

import collections
import threading
from typing import Any

_NAMES = ("allocations", "allocated_bytes", "active_requests", "active_bytes")
_NO_TIMES = dict.fromkeys(("total", "max", "min", "count", "avg"), 0)
_counters = {name: dict.fromkeys(("current", "peak", "allocated", "freed"), 0) for name in _NAMES}
_cached = collections.Counter[int]()  # blocks by size
_lock = threading.RLock()


class PinnedBlock:
    """Counts as in use for as long as it lives."""

    def __init__(self, nbytes: int) -> None:
        self._size = size = 1 << (nbytes - 1).bit_length()
        with _lock:
            if _cached[size]:
                _cached[size] -= 1
            else:
                _change(allocations=1, allocated_bytes=size)
            _change(active_requests=1, active_bytes=size)

    def __del__(self) -> None:
        with _lock:
            _cached[self._size] += 1
            _change(active_requests=-1, active_bytes=-self._size)


def _change(**changes: int) -> None:
    for name, change in changes.items():
        counter = _counters[name]
        counter["current"] += change
        counter["peak"] = max(counter["peak"], counter["current"])
        counter["allocated" if change > 0 else "freed"] += abs(change)


def empty_cache() -> None:
    with _lock:
        while _cached:
            size, count = _cached.popitem()
            _change(allocations=-count, allocated_bytes=-count * size)


def nested() -> dict[str, Any]:
    return {
        **{name: dict(counter) for name, counter in _counters.items()},
        "num_host_alloc": _counters["allocations"]["allocated"],
        "num_host_free": _counters["allocations"]["freed"],
        **{name: dict(_NO_TIMES) for name in ("host_alloc_time", "host_free_time")},
    }


def reset_peaks() -> None:
    for counter in _counters.values():
        counter["peak"] = counter["current"]


def reset_totals() -> None:
    for counter in _counters.values():
        counter["allocated"] = counter["freed"] = 0
