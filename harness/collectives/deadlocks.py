"""Who waits for whom, read from the ledger."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from harness.collectives.calls import NEW_GROUP, SEND, Call
from harness.collectives.ledger import Entry, Page

GATHER = "world.gather"


class Need(NamedTuple):
    """A call that cannot end until more ranks make theirs."""

    call: Call
    absent: frozenset[int]
    any_will_do: bool = False

    def is_hopeless(self, stuck: Collection[int]) -> bool:
        blockers = [rank in stuck for rank in self.absent]
        return bool(blockers) and (all if self.any_will_do else any)(blockers)


def unanswered(pages: Sequence[Page], rank: int, excused: Collection[int] = ()) -> list[Need]:
    """The oldest call of ``rank`` in each channel that some member has yet to join."""
    page, needs = pages[rank], []
    for channel, count in page.counts().items():
        if channel in excused:
            continue
        if (latest := page.call_at(channel, count - 1)) is None or latest.is_wildcard:
            continue
        position = min(pages[member].count(channel) for member in latest.members(rank))
        if position < count:
            call = page.call_at(channel, position) or latest
            absent = (m for m in call.members(rank) if pages[m].count(channel) <= position)
            needs.append(Need(call, frozenset(absent)))
    return needs


def awaited(pages: Sequence[Page], rank: int, entry: Entry) -> Need:
    call = entry.call
    if call.is_wildcard:
        others = frozenset(call.ranks) - {rank}
        offers = (need.call for other in others for need in unanswered(pages, other))
        is_offered = any(_could_answer(offer, call, rank) for offer in offers)
        return Need(call, frozenset() if is_offered else others, any_will_do=True)
    members = call.running(call.new_ranks) if call.name == NEW_GROUP else call.members(rank)
    absent = (member for member in members if pages[member].count(entry.channel) <= entry.position)
    return Need(call, frozenset(absent))


def stuck_ranks(needs: dict[int, list[Need]], ended: Collection[int]) -> dict[int, list[Need]]:
    """The waiting ranks that can never go on. Any one of a rank's needs may be what it waits for.

    Assume that all are stuck, then release each whose need a free rank could still meet.
    """
    stuck = dict(needs)
    while True:
        blockers = {*stuck, *ended}
        free = [
            rank for rank, own in stuck.items() if not all(n.is_hopeless(blockers) for n in own)
        ]
        if not free:
            return stuck
        for rank in free:
            del stuck[rank]


def _could_answer(offer: Call, wildcard: Call, receiver: int) -> bool:
    is_for_us = (
        offer.name == SEND and offer.peer is not None and offer.ranks[offer.peer] == receiver
    )
    return is_for_us and (offer.ranks, offer.tag) == (wildcard.ranks, wildcard.tag)
