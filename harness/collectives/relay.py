"""The ledger of ranks that share no memory, as on several machines: the driver keeps it for them.

A rank's writes reach the driver before its next read does, so of two ranks that disagree, one
still sees the other before it launches its call. That costs a round trip for each collective.
"""

import functools
from collections.abc import Sequence
from typing import Any

from harness.collectives import ledger
from harness.collectives.calls import Call
from harness.rank.link import Link

WRITE, READ = "ledger-write", "ledger-read"
_WRITERS = (
    "begin_epoch",
    "turn_off",
    "append",
    "retract",
    "set_waiting",
    "add_wildcards",
    "add_timed_waits",
    "note_future",
)


def own_page(link: Link) -> ledger.Page:
    """A private page, which the driver's copy follows step by step."""
    page = ledger.private_page()

    def write(name: str, original: Any, *args: Any) -> Any:
        link.tell(WRITE, (name, args))
        return original(*args)

    vars(page).update({n: functools.partial(write, n, getattr(page, n)) for n in _WRITERS})
    return page


class RelayedPeers(ledger.Peers):
    def __init__(self, link: Link) -> None:
        self._link = link

    def doubtful(self, ranks: Sequence[int], channel: int, position: int, digest: int) -> list[int]:
        if not (ranks and self._link.in_task):
            return []
        return list(self._link.ask(READ, ("doubtful", (ranks, channel, position, digest))))

    def call_at(self, rank: int, channel: int, position: int) -> Call | None:
        call: Call | None = self._link.ask(READ, ("call_at", (rank, channel, position)))
        return call

    def has_forgotten(self, rank: int, channel: int, position: int) -> bool:
        return bool(self._link.ask(READ, ("has_forgotten", (rank, channel, position))))
