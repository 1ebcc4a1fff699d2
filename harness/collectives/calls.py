"""One rank's side of a collective, as plain data, and what two sides must agree on."""

import hashlib
import math
from typing import NamedTuple

Shape = tuple[int, ...]

SEND, RECV, NEW_GROUP = "send", "recv", "new_group"
SPLIT = "split"  # the op of a new_group that is really a split_group of all its ranks
SHAPE_ONLY = "shape, though not the number of elements"


class Call(NamedTuple):
    """What one rank passed to one collective, send or recv. The ledger holds it pickled."""

    name: str  # as in torch.distributed
    ranks: tuple[int, ...]  # the group's members, by global rank and in group order
    line: tuple[str, int] | None
    dtypes: tuple[str, ...] = ()
    shapes: tuple[Shape, ...] = ()  # of the tensors that every member must have alike
    nbytes: int = 0
    layouts: tuple[str, ...] = ()  # empty if all are contiguous
    op: str = ""
    root: int | None = None  # a group rank
    peer: int | None = None  # a group rank; None in a recv from any source
    tag: int = 0
    # Elements to and from each member, where those may differ.
    sent: tuple[int, ...] | None = None
    received: tuple[int, ...] | None = None
    new_ranks: tuple[int, ...] = ()  # of the group that new_group makes
    unchecked: bool = False  # a recv whose place in the sender's order is not known
    times_out: bool = False  # by itself, before the test does
    backend: str = ""  # in a group that has several, each of which keeps an order of its own
    started: tuple[int, ...] = ()  # the only ranks that run, if they stand for the rest

    @property
    def is_point_to_point(self) -> bool:
        return self.name in (SEND, RECV)

    @property
    def is_wildcard(self) -> bool:
        return self.name == RECV and self.peer is None

    @property
    def family(self) -> str:
        """The name without the variant, which differs by API and by torch version."""
        return (
            self.name.removesuffix("_into_tensor").removesuffix("_tensor").removesuffix("_single")
        )

    def members(self, caller: int) -> tuple[int, ...]:
        """The global ranks that must all make this call."""
        return self.running(self.ranks if self.peer is None else (caller, self.ranks[self.peer]))

    def running(self, ranks: tuple[int, ...]) -> tuple[int, ...]:
        """Leave out the absent ranks, which make no call and are owed none."""
        return tuple(filter(set(self.started).__contains__, ranks)) if self.started else ranks

    def payload(self) -> str:
        return ", ".join(f"{d}{list(s)}" for d, s in zip(self.dtypes, self.shapes, strict=True))

    def describe(self) -> str:
        """Describe the call for a report, with global ranks."""
        if self.name == NEW_GROUP:
            function = "split_group" if self.op == SPLIT else NEW_GROUP
            return f"{function}({list(self.new_ranks)})"
        words = [self.name, self.op, self.payload(), *dict.fromkeys(self.layouts)]
        if self.root is not None:
            words.append(f"root={self.ranks[self.root]}")
        if self.is_point_to_point:
            peer = "any rank" if self.peer is None else self.ranks[self.peer]
            words.append(f"{'to' if self.name == SEND else 'from'} {peer}")
        if self.tag:
            words.append(f"tag={self.tag}")
        if self.sent is not None and self.received is not None:
            words.append(f"sends {list(self.sent)} expects {list(self.received)} elements")
        return " ".join(filter(None, words))

    def digest(self, same_line: bool) -> int:
        """Hash what the sides must agree on.

        Two sides with one digest agree, so that the usual case needs no closer look.
        """
        if self.sent is not None:
            return 0
        if self.is_point_to_point:
            return stable_hash((self.dtypes, self.shapes, self.layouts))
        return stable_hash(self._replace(line=self.line if same_line else None, times_out=False))


def stable_hash(value: object) -> int:
    digest = hashlib.blake2b(ascii(value).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") or 1


def disagreement(ours: Call, us: int, theirs: Call, them: int, same_line: bool) -> str | None:
    """What two global ranks' sides of one call disagree on, if anything."""
    if ours.unchecked or theirs.unchecked:
        return None
    if ours.name != theirs.name and not ours.is_point_to_point:
        return "collective"
    if ours.ranks != theirs.ranks or ours.new_ranks != theirs.new_ranks:
        return "group's ranks"
    if set(ours.dtypes) != set(theirs.dtypes):
        return "dtype"
    if ours.op != theirs.op:
        return "reduce op"
    if ours.root != theirs.root:
        return "root"
    is_uneven = ours.sent is not None or theirs.sent is not None
    if is_uneven:
        here, there = ours.ranks.index(us), ours.ranks.index(them)
        (out, into), (their_out, their_into) = _splits(ours), _splits(theirs)
        if out[there] != their_into[here] or into[there] != their_out[here]:
            return "split sizes"
    elif [*map(math.prod, ours.shapes)] != [*map(math.prod, theirs.shapes)]:
        return "shape"
    elif ours.dtypes != theirs.dtypes:
        return "dtype"
    if ours.layouts != theirs.layouts:
        return "memory layout"
    if same_line and ours.line != theirs.line and not ours.is_point_to_point:
        return "calling line"
    # Up to one element has no order to get wrong, and torch's own pipelines send [] to [1].
    pairs = () if is_uneven else zip(ours.shapes, theirs.shapes, strict=True)
    return SHAPE_ONLY if any(a != b and math.prod(a) > 1 for a, b in pairs) else None


def _splits(call: Call) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if call.sent is not None and call.received is not None:
        return call.sent, call.received
    total = sum(map(math.prod, call.shapes))
    even = (total if call.name == "all_gather" else total // len(call.ranks),) * len(call.ranks)
    return even, even
