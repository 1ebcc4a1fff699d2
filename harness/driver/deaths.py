"""Whether a process on this machine is dying, asked of the kernel.

The fork server reports a rank's death only once it has reaped it, which can be long after the kill:
a large process takes time to exit, and the server may not be scheduled meanwhile.
"""

import os
import re
import signal
from collections.abc import Sequence

import psutil

_HAS_PROCFS = os.path.exists("/proc/self/status")
_PENDING = re.compile(rb"\n(?:SigPnd|ShdPnd):\s*(\w+)")
_PARENT = re.compile(rb"\nPPid:\s*(\d+)")
_CHUNK = 4096
_SIGKILL_BIT = 1 << (signal.SIGKILL - 1)


def is_dying(pid: int) -> bool:
    """Whether the process has been sent SIGKILL, is exiting, or is gone."""
    return _parent_if_alive(pid) is None


def dying_ranks(pids: Sequence[int]) -> list[int]:
    """The ranks that are dying, or whose fork server or template is, since they die with it."""
    verdicts = {os.getpid(): False}

    def is_doomed(pid: int) -> bool:
        if pid not in verdicts:
            parent = _parent_if_alive(pid)
            verdicts[pid] = not parent or is_doomed(parent)  # an orphan's line ends at pid 0
        return verdicts[pid]

    return list(filter(is_doomed, pids))


def _parent_if_alive(pid: int) -> int | None:
    try:
        if not _HAS_PROCFS:
            process = psutil.Process(pid)
            return None if process.status() == psutil.STATUS_ZOMBIE else int(process.ppid())
        # Not through psutil, which knows no pending signals and would show in each test's time.
        status = _read(f"/proc/{pid}/status")
    except (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess):
        return None
    # SIGKILL is pending from before kill() returns until the process is reaped. One that exits in
    # any other way loses its memory before its files close, so before anyone else can tell.
    is_killed = any(int(mask, 16) & _SIGKILL_BIT for mask in _PENDING.findall(status))
    if is_killed or b"\nVmSize:" not in status or b"\nState:\tZ" in status:
        return None
    return int(_PARENT.findall(status)[0])


def _read(path: str) -> bytes:
    """Read a file, with half the system calls that a file object would make."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        text = os.read(descriptor, _CHUNK)
        while text and len(text) % _CHUNK == 0 and (more := os.read(descriptor, _CHUNK)):
            text += more
        return text
    finally:
        os.close(descriptor)
