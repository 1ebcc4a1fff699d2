"""The run's private folder. One that a killed run has left is cleared by the next."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _LOCK = "harness-sim-", "in-use"
# A socket's path may have about 100 bytes. The programs on a node make theirs in a subfolder.
_LONGEST_PARENT, _LONGEST_PARENT_OF_NODES = 70, 30


@contextlib.contextmanager
def private(has_nodes: bool) -> Iterator[str]:
    longest = _LONGEST_PARENT_OF_NODES if has_nodes else _LONGEST_PARENT
    parent = tempfile.gettempdir() if len(tempfile.gettempdirb()) <= longest else "/tmp"
    _clear_abandoned(Path(parent))
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as at,
        open(os.path.join(at, "new"), "wb") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(lock.name, os.path.join(at, _LOCK))  # only now, or it could be found unlocked
        yield at


def _clear_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # it is in use, or no folder of ours
            if folder.lstat().st_uid == os.getuid():
                with open(folder / _LOCK, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
