"""The counters of ``memory_stats()``. It uses no torch.

Updating some thirty of them would cost more than the allocation itself. So each change is noted as
one row, and the rows are added up in batches.
"""

import struct
from typing import Any

import numpy as np

_BY_POOL = (
    *("allocation", "allocated_bytes", "active", "active_bytes", "requested_bytes"),
    *("inactive_split", "inactive_split_bytes", "segment", "reserved_bytes"),
)
_OVERALL = ("oversize_allocations", "oversize_segments")
_POOLS = ("all", "small_pool", "large_pool")
_COLUMNS = len(_BY_POOL) + len(_OVERALL)
_ROW = struct.Struct(f"{1 + _COLUMNS}q")
row = _ROW.pack
"""Takes whether the pool is the small one, and then the change of each counter, in that order."""
BATCH = 2048 * _ROW.size


class Counters:
    """Add to ``rows``, and call ``add_up`` once they are longer than ``BATCH``."""

    def __init__(self) -> None:
        self.rows = bytearray()
        self._current, self._peak, self._added, self._removed = np.zeros((4, 3, _COLUMNS), np.int64)

    def add_up(self) -> None:
        if not self.rows:
            return
        rows = np.frombuffer(bytes(self.rows), np.int64).reshape(-1, 1 + _COLUMNS)
        self.rows.clear()
        changes = np.ascontiguousarray(rows[:, 1:].T)
        levels, added = changes.cumsum(1), np.maximum(changes, 0)
        small_levels, small_added = (changes * rows[:, 0]).cumsum(1), added @ rows[:, 0]
        levels = np.stack([levels, small_levels, levels - small_levels])
        added = np.stack([total := added.sum(1), small_added, total - small_added])
        np.maximum(self._peak, self._current + levels.max(2), out=self._peak)
        self._current += levels[:, :, -1]
        self._added += added
        self._removed += added - levels[:, :, -1]

    def reset_peaks(self) -> None:
        self.add_up()
        self._peak[:] = self._current

    def reset_totals(self) -> None:
        self.add_up()
        self._added[:] = self._removed[:] = 0

    def as_dict(self) -> dict[str, Any]:
        """Nest them as torch does."""
        self.add_up()
        metrics = ("current", "peak", "allocated", "freed")
        table = np.stack([self._current, self._peak, self._added, self._removed]).T.tolist()
        nested = {
            name: {
                pool: dict(zip(metrics, figures, strict=True))
                for pool, figures in zip(_POOLS, pools, strict=True)
            }
            for name, pools in zip((*_BY_POOL, *_OVERALL), table, strict=True)
        }
        return nested | {name: nested[name]["all"] for name in _OVERALL}
