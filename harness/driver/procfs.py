"""What Linux tells of a process or a thread, beyond what psutil reads."""

import os
import time
from pathlib import Path

_PATIENCE_SECONDS = 0.5


def stat_fields(folder: str) -> list[bytes]:
    """Read the fields of ``stat`` from the state on.

    The name before them may hold spaces and brackets.
    """
    with open(f"{folder}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2].split()


def sent_if_asleep(pid: int) -> int | None:
    """Count the bytes that gloo's threads have written, or return None if a thread is running.

    Each group has a thread that wakes every 10 ms to look at its sockets. With many groups on a
    busy machine, one of them always waits for a core. So each may take a moment to fall asleep, and
    the count tells whether it was at work.
    """
    sent, give_up = 0, time.monotonic() + _PATIENCE_SECONDS
    for thread in Path(f"/proc/{pid}/task").iterdir():
        name = (thread / "comm").read_bytes()
        is_counted = b"gloo" in name and os.access(thread / "io", os.R_OK)
        while stat_fields(str(thread))[:1] != [b"S"]:
            if not (is_counted and b"tcp_loop" in name) or time.monotonic() > give_up:
                return None
            time.sleep(0.001)
        if is_counted:
            sent += int((thread / "io").read_text().partition("wchar:")[2].split()[0])
    return sent
