"""The memory counters, under the keys of CUDA's caching allocator.

Nothing is cached, so reserved is the same as allocated. Each storage is a segment of its own, in
the large pool.
"""

from typing import Any

from harness.sim.machine import machine
from harness.sim.memory import usage
from harness.sim.torch_api import properties

_ZERO = usage.Counter().as_dict()
_EVENTS = ("num_alloc_retries", "num_sync_all_streams", "num_oom_rejections")
_fractions: dict[int, float] = {}


def _usage(device: Any) -> usage.Usage:
    return usage.by_device[machine.index_of(device)]


def _by_pool(counts: dict[str, int]) -> dict[str, dict[str, int]]:
    return {"all": dict(counts), "large_pool": dict(counts), "small_pool": dict(_ZERO)}


def nested(device: Any = None) -> dict[str, Any]:
    usage = _usage(device)
    nbytes, blocks = usage.sizes.as_dict(), usage.blocks.as_dict()
    sizes = ("allocated_bytes", "reserved_bytes", "active_bytes")
    return {
        "requested_bytes": _by_pool(usage.requested.as_dict()),
        **{name: _by_pool(nbytes) for name in sizes},
        **{name: _by_pool(blocks) for name in ("allocation", "segment", "active")},
        **{name: _by_pool(_ZERO) for name in ("inactive_split", "inactive_split_bytes")},
        **{name: dict(_ZERO) for name in ("oversize_allocations", "oversize_segments")},
        **dict.fromkeys(_EVENTS, 0),
        "num_ooms": usage.refusals,
        "num_device_alloc": blocks["allocated"],
        "num_device_free": blocks["freed"],
        "max_split_size": -1,
    }


def reset_peaks(device: Any = None) -> None:
    _usage(device).reset_peaks()


def reset_totals(device: Any = None) -> None:
    _usage(device).reset_totals()


def free_and_total(device: Any = None) -> tuple[int, int]:
    total = properties.of(device).total_memory
    return max(0, total - _usage(device).allocated), total


def set_fraction(fraction: float, device: Any = None) -> None:
    _fractions[machine.index_of(device)] = fraction
    _usage(device).limit = int(fraction * properties.of(device).total_memory)


def get_fraction(device: Any = None) -> float:
    return _fractions.get(machine.index_of(device), 1.0)


def lift_limits() -> None:
    while _fractions:
        _usage(_fractions.popitem()[0]).limit = usage.capacity
