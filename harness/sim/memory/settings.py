"""The allocator's settings, as ``PYTORCH_CUDA_ALLOC_CONF`` writes them. It uses no torch."""

import dataclasses
import re
import sys

MIB = 2**20
SMALLEST_BLOCK = 512
_INTERVALS = 16  # of roundup_power2_divisions: one for each power of two, from 1 MiB
_IGNORED = """
    backend release_lock_on_cudamalloc release_lock_on_hipmalloc pinned_use_cuda_host_register
    pinned_use_hip_host_register pinned_num_register_threads pinned_use_background_threads
    pinned_reserve_segment_size_mb pinned_free_catch_all pinned_max_round_threshold_mb
    pinned_max_cached_size_mb graph_capture_record_stream_reuse throw_on_cudamalloc_oom
"""


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    """Sizes are in bytes."""

    text: str = ""
    expandable_segments: bool = False
    max_split_size: int = sys.maxsize
    max_non_split_rounding: int = 20 * MIB
    large_segment_size: int = 20 * MIB
    garbage_collection_threshold: float = 0.0
    divisions: tuple[int, ...] = ()  # for each interval
    per_process_memory_fraction: float = 1.0

    @property
    def max_split_size_shown(self) -> int:
        return -1 if self.max_split_size == sys.maxsize else self.max_split_size

    def rounded(self, nbytes: int) -> int:
        """Return the size of the block for a request."""
        power = nbytes.bit_length() - 1
        parts = self.divisions[max(0, min(power - 20, _INTERVALS - 1))] if self.divisions else 0
        is_divided = parts > 1 and nbytes > SMALLEST_BLOCK * parts
        return nbytes + -nbytes % ((1 << power) // parts if is_divided else SMALLEST_BLOCK)


def parse(text: str, before: Settings) -> Settings:
    """Read a text that torch's own parser has accepted, though in a CPU build it skips some keys.

    As in torch, three settings fall back to their defaults, and the others stay as ``before``.
    """
    settings = dataclasses.replace(
        before, text=text, max_split_size=sys.maxsize, garbage_collection_threshold=0, divisions=()
    )
    for key, value in re.findall(r"([^,:]+):(\[[^\]]*\]|[^,]*)", "".join(text.split())):
        if key == "expandable_segments":
            settings = dataclasses.replace(settings, expandable_segments=value == "True")
        elif key in ("max_split_size_mb", "max_non_split_rounding_mb", "large_segment_size_mb"):
            settings = _with(settings, key.removesuffix("_mb"), _integer(value) * MIB)
        elif key in ("garbage_collection_threshold", "per_process_memory_fraction"):
            if not 0 <= float(value) <= 1:
                raise ValueError(f"{key} is invalid, set it in [0.0, 1.0]")
            settings = _with(settings, key, float(value))
        elif key == "roundup_power2_divisions":
            settings = dataclasses.replace(settings, divisions=_divisions(value))
        elif key == "backend" and value not in ("native", "cudaMallocAsync"):
            raise ValueError("Unknown allocator backend, options are native and cudaMallocAsync")
        elif key not in _IGNORED.split():
            raise ValueError(f"Unrecognized key '{key}' in CUDA allocator config.")
    return settings


def _with(settings: Settings, field: str, value: float) -> Settings:
    return dataclasses.replace(settings, **{field: value})  # type: ignore[arg-type]


def _integer(text: str) -> int:
    """Read the leading digits, as C++ does."""
    return int(re.split(r"\D", text.removeprefix("+"))[0])


def _divisions(text: str) -> tuple[int, ...]:
    """Read ``4`` or ``[256:1,512:2,>:4]``. The first entry also serves all smaller sizes."""
    if not text.startswith("["):
        return (_integer(text),) * _INTERVALS
    divisions, last = [0] * _INTERVALS, 0
    for place, (mib, parts) in enumerate(re.findall(r"([^\[,:]+):(\d+)", text)):
        if mib == ">":
            start, end = last + 1, _INTERVALS
        else:
            last = min(_integer(mib).bit_length() - 1, _INTERVALS - 1)
            start, end = last if place else 0, last + 1
        divisions[start:end] = [int(parts)] * (end - start)
    return tuple(divisions)
