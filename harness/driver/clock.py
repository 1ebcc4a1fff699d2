"""A task's own time, which stands still while a rank imports or is being debugged."""

import collections
import contextlib
import time
from collections.abc import Iterator

_DRIVER = -1


class Clock:
    """The clock of one task, in the driver. It runs while nobody holds it."""

    def __init__(self) -> None:
        self._holds: collections.Counter[int] = collections.Counter()  # by rank
        self._elapsed = 0.0
        self._changed_at = time.monotonic()

    def now(self) -> float:
        return self._elapsed + (0 if self._holds else time.monotonic() - self._changed_at)

    def stood_for(self) -> float:
        """Return the seconds since anyone last held or released the clock, or 0 while it runs."""
        return time.monotonic() - self._changed_at if self._holds else 0

    def is_held_by(self, rank: int) -> bool:
        return rank in self._holds

    def hold(self, rank: int) -> None:
        self._change(rank, 1)

    def release(self, rank: int) -> None:
        self._change(rank, -1)

    def release_all(self, rank: int) -> None:
        if rank in self._holds:
            self._change(rank, -self._holds[rank])

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.hold(_DRIVER)
        try:
            yield
        finally:
            self.release(_DRIVER)

    def _change(self, rank: int, count: int) -> None:
        self._elapsed, self._changed_at = self.now(), time.monotonic()
        self._holds[rank] += count
        self._holds = +self._holds
