"""Stopping a job that outgrows this machine, before the kernel has to kill anything."""

import contextlib
from pathlib import Path

import psutil

from harness._util.sizes import show
from harness.errors import HarnessError

MARGIN = 2**29
ADVICE = (
    "Simulated tensors are held in the host's RAM. To run a job of this size, let its big tensors "
    "go without values: harness-sim --shapes-only, or shapes_only=True."
)
_BYTES_BETWEEN_LOOKS = 2**25
_LARGE_PROCESS = 2**30  # a smaller one is not what fills the machine
_CGROUP = Path("/sys/fs/cgroup")
_unseen = 0


def available() -> int:
    """Return the bytes that can still be had, within a container's limit if there is one."""
    room: int = psutil.virtual_memory().available
    if room < 8 * MARGIN:
        room += psutil.swap_memory().free
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        room = min(room, limit - int(used["anon"]) - int(used["shmem"]))
    return room


def require(nbytes: int) -> None:
    """Call it before taking memory. It looks at the machine only now and then."""
    global _unseen
    _unseen += nbytes
    if _unseen >= _BYTES_BETWEEN_LOOKS:
        _unseen = 0
        is_short = nbytes > (room := available()) - MARGIN
        if is_short and nbytes + psutil.Process().memory_info().rss > _LARGE_PROCESS:
            raise HarnessError(
                f"this machine is running out of memory: a tensor needs {show(nbytes)}, and only "
                f"{show(max(0, room))} is left. {ADVICE}"
            )
