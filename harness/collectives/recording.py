"""What ``world.collectives()`` records."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from harness.collectives.calls import Call


class Collective(NamedTuple):
    """One call that this rank made."""

    name: str
    """``all_gather``, ``reduce_scatter``, ``send`` and so on, whichever variant was called."""
    ranks: tuple[int, ...]
    """The global ranks of its group."""
    bytes: int
    """The size of this rank's input, or for ``scatter`` and ``recv`` of its output."""
    text: str
    """Its line in the log's text form."""


class CollectiveLog:
    """This rank's calls, in order. ``str(log)`` is a stable text for snapshots, one call a line."""

    def __init__(self) -> None:
        self._calls: list[Collective] = []

    @property
    def counts(self) -> collections.Counter[str]:
        """The number of calls by name."""
        return collections.Counter(call.name for call in self._calls)

    @property
    def bytes(self) -> int:
        """The bytes of all calls together."""
        return sum(call.bytes for call in self._calls)

    def __iter__(self) -> Iterator[Collective]:
        return iter(self._calls)

    def __len__(self) -> int:
        return len(self._calls)

    def __getitem__(self, index: int) -> Collective:
        return self._calls[index]

    def __str__(self) -> str:
        return "".join(f"{call.text}\n" for call in self._calls)

    def __repr__(self) -> str:
        return f"<CollectiveLog of {dict(self.counts)}>"

    def _add(self, call: Call) -> None:
        self._calls.append(Collective(call.family, call.ranks, call.nbytes, _text(call)))


def _text(call: Call) -> str:
    """Write one line of the log. Users store it in snapshots, so it must never change.

    It has no device, file or global rank, so one snapshot serves all ranks of a mesh.
    """
    words = [call.family, call.op, call.payload()]
    if call.root is not None:
        words.append(f"root={call.root}")
    if call.is_point_to_point:
        words.append(f"peer={'any' if call.peer is None else call.peer}")
    return " ".join([*filter(None, words), f"ranks={len(call.ranks)}", f"bytes={call.nbytes}"])
