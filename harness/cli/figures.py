"""What a process has used, for the closing table.

It rewrites a file of its own at each change. A message at its end would not come from the ranks
that a launcher kills once one has run out of memory.
"""

import contextlib
import dataclasses
import pickle
from collections.abc import Iterator
from pathlib import Path


@dataclasses.dataclass
class Figures:
    rank: int | None = None  # None for a process that has never made a default group
    peaks: dict[int, int] = dataclasses.field(default_factory=dict)  # by the machine's GPU
    calls: int = 0
    nbytes: int = 0
    refusals: int = 0  # out-of-memory errors

    def encode(self) -> bytes:
        return pickle.dumps(vars(self), protocol=4)


def found_in(folder: str) -> Iterator[Figures]:
    for path in Path(folder).iterdir():
        with contextlib.suppress(EOFError, pickle.UnpicklingError):  # it was killed as it began
            yield Figures(**pickle.loads(path.read_bytes()))
