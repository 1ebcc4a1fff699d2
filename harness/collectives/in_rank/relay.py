"""The ledger of ranks that share no memory, as on several machines: the driver keeps it for them.

A rank's writes reach the driver before its next read does, so of two ranks that disagree, one
still sees the other before it launches its call. That costs a round trip for each collective.
"""

import functools
from collections.abc import Callable, Sequence

from harness.collectives import ledger
from harness.collectives.calls import Call
from harness.collectives.ledger import Page, Peers
from harness.collectives.messages import LedgerRead, LedgerWrite
from harness.wire.link import Link

_WRITERS: tuple[Callable[..., object], ...] = (
    *(Page.begin_epoch, Page.turn_off, Page.append, Page.retract, Page.log),
    *(Page.set_waiting, Page.set_goal, Page.add_wildcards, Page.add_timed_waits, Page.note_future),
)


def own_page(link: Link) -> Page:
    """A private page, which the driver's copy follows step by step."""
    page = ledger.private_page()

    def write(method: Callable[..., object], *args: object) -> object:
        link.tell(LedgerWrite(method, args))
        return method(page, *args)

    vars(page).update({method.__name__: functools.partial(write, method) for method in _WRITERS})
    return page


class RelayedPeers(Peers):
    """Lives in a rank, and asks the driver where ``Peers`` would read shared memory."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def may_disagree(
        self, ranks: Sequence[int], channel: int, position: int, digest: int
    ) -> list[int]:
        if not (ranks and self._link.in_task):
            return []
        return self._link.ask(LedgerRead(Peers.may_disagree, (ranks, channel, position, digest)))

    def call_at(self, rank: int, channel: int, position: int) -> Call | None:
        return self._link.ask(LedgerRead(Peers.call_at, (rank, channel, position)))

    def has_made(self, rank: int, channel: int, position: int) -> bool:
        return self._link.ask(LedgerRead(Peers.has_made, (rank, channel, position)))

    def has_forgotten(self, rank: int, channel: int, position: int) -> bool:
        return self._link.ask(LedgerRead(Peers.has_forgotten, (rank, channel, position)))
