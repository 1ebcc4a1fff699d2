"""Which GPUs this process may use, by names that mean the same in every process.

CUDA itself is asked. NVML, which torch counts with, numbers GPUs in PCI order where CUDA by default
puts the fastest first, and lists a GPU that is split by MIG as if it were whole.
"""

import functools
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

from harness._util.text import words

_DRIVER_FILE = "/dev/nvidiactl"
_PROBE_SECONDS = 120


def visible() -> list[str]:
    """List the GPUs in CUDA's order, after ``CUDA_VISIBLE_DEVICES`` (indices or UUIDs)."""
    if declared := os.environ.get("HARNESS_GPUS"):
        return chosen_from(list(words(declared)))
    if (shown := _shown_by_cuda()) is not None:
        return list(shown)
    # With no UUIDs to be had, an index stands for its GPU.
    present = _counted_by_torch()
    chosen = words(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    return list(chosen[:present]) or [str(index) for index in range(present)]


def candidates(needed: int) -> list[str]:
    """The visible GPUs that can serve a world which needs that many."""
    return visible() if needed == 1 else _whole(visible())


def count() -> int:
    """The most GPUs that one world can have. It imports torch."""
    return _capacity(visible()) if _counted_by_torch() else 0


def count_without_torch() -> int:
    """Like ``count``, for a run that may never need torch. It knows only NVIDIA's GPUs."""
    if not (os.path.exists(_DRIVER_FILE) and _torch_has_cuda()):
        return 0
    return _capacity(list(_shown_by_cuda() or ()))


def _counted_by_torch() -> int:
    """Count the GPUs through torch, which asks NVML, so this process gets no CUDA context."""
    import torch

    return torch.cuda.device_count()


def _capacity(names: list[str]) -> int:
    return len(_whole(names)) or min(1, len(names))


def _whole(names: list[str]) -> list[str]:
    """Leave out MIG slices. A process can use only one MIG slice, and NCCL cannot join several."""
    return [name for name in names if not name.startswith("MIG-")]


def chosen_from(installed: list[str]) -> list[str]:
    """Those that ``CUDA_VISIBLE_DEVICES`` shows, in its order."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return installed
    found: list[str] = []
    for entry in map(str.strip, chosen.split(",")):
        if entry.startswith("MIG-"):
            matches = [entry]
        elif entry.isdecimal():
            matches = installed[int(entry) : int(entry) + 1]
        else:
            matches = [name for name in installed if entry and name.startswith(entry)]
        if len(matches) != 1:
            break  # as CUDA does
        if matches[0] in found:
            return []  # a repeat makes the whole list invalid
        found += matches
    return found


def _shown_by_cuda() -> tuple[str, ...] | None:
    """List the GPUs that CUDA shows, or return None if it cannot be asked, as on ROCm."""
    return _probe(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))


@functools.cache
def _probe(*variables: str | None) -> tuple[str, ...] | None:
    """Run the probe script. The arguments only key the cache: the script inherits them."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py"))]
    try:
        listed = subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return tuple(listed.stdout.split())


def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    return bool(runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda"))
