"""``torch.cuda.set_sync_debug_mode``: objecting when the host waits for a stream."""

import warnings

from harness._util.callers import user_line, where

DEFAULT, WARN, ERROR = range(3)
_WORDS = "called a synchronizing CUDA operation"


class SyncDebugMode:
    """As on CUDA, it is one for all threads, and passes waits for an event or a whole device."""

    def __init__(self) -> None:
        self._mode = DEFAULT

    def get(self) -> int:
        return self._mode

    def set(self, mode: int) -> None:
        if mode not in (DEFAULT, WARN, ERROR):
            raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
        self._mode = mode

    def check(self, op: str) -> None:
        if self._mode == ERROR:
            raise RuntimeError(f"{_WORDS}: {op}, at {where()}.")
        if self._mode == WARN:
            warnings.warn_explicit(f"{_WORDS}: {op}", UserWarning, *user_line() or (__file__, 0))
