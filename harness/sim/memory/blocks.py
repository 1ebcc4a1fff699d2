"""What the caching allocator is made of: segments, their blocks, and pools of free blocks."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from typing import Any

# A block's state. The first three are the words of a snapshot.
FREE, ALLOCATED, AWAITING = "inactive", "active_allocated", "active_awaiting_free"
UNMAPPED, EDGE = "unmapped", "edge"
PoolId = tuple[int, int]
DEFAULT_POOL: PoolId = (0, 0)


class Block:
    """A range of a segment. An allocated one is never used again, so it serves as a record."""

    __slots__ = (
        *("address", "size", "state", "segment", "prev", "next", "requested", "waits"),
        *("idle_since", "frames", "serial", "made_at", "layout", "role"),
    )  # fmt: skip
    requested: int
    waits: int  # for how many streams, before it is free
    idle_since: int  # how many requests its pool had had when it became free
    # The allocator leaves these to its user.
    frames: Any
    serial: int
    made_at: Any
    layout: Any
    role: str

    def __init__(self, address: int, size: int, state: str, prev: "Block", after: "Block") -> None:
        """Make it, and link it between the two."""
        self.address, self.size, self.state = address, size, state
        self.segment: Segment = prev.segment
        self.prev, self.next = prev, after
        prev.next = after.prev = self

    def unlink(self) -> None:
        self.prev.next, self.next.prev = self.next, self.prev

    @property
    def is_split(self) -> bool:
        return self.prev is not self.next


class Segment(Block):
    """One piece of memory from the driver. Its blocks form a ring, which begins and ends at it."""

    __slots__ = ("is_expandable", "pool")

    def __init__(self, address: int, size: int, pool: "Pool", is_expandable: bool) -> None:
        self.address, self.size, self.state = address, size, EDGE
        self.pool, self.is_expandable = pool, is_expandable
        self.segment = self.prev = self.next = self
        Block(address, size, UNMAPPED if is_expandable else FREE, self, self)

    def blocks(self) -> Iterator[Block]:
        block = self.next
        while block is not self:
            yield block
            block = block.next


class Pool:
    """The free blocks of one stream, either small or large, in order of size and then address."""

    def __init__(self, pool_id: PoolId, stream: Hashable, is_small: bool) -> None:
        self.id, self.stream, self.is_small = pool_id, stream, is_small
        self.requests = 0
        self.unmapped: list[Block] = []  # of its expandable segments
        self._sizes: list[int] = []
        # The lowest address is last, where taking it is quick however many there are.
        self._by_size: dict[int, list[int]] = {}  # negated addresses
        self._by_address: dict[int, Block] = {}  # likewise

    def add(self, block: Block) -> None:
        block.idle_since, size, key = self.requests, block.size, -block.address
        self._by_address[key] = block
        if size in self._by_size:
            insort(self._by_size[size], key)
        else:
            self._by_size[size] = [key]
            insort(self._sizes, size)

    def remove(self, block: Block) -> None:
        alike, key = self._by_size[size := block.size], -block.address
        del self._by_address[key]
        if len(alike) == 1:
            del self._by_size[size], self._sizes[bisect_left(self._sizes, size)]
        else:
            del alike[bisect_left(alike, key)]

    def take_best_fit(self, size: int) -> Block | None:
        """Remove and return the first block of at least that size."""
        self.requests += 1
        if (at := bisect_left(sizes := self._sizes, size)) == len(sizes):
            return None
        key = (alike := self._by_size[sizes[at]]).pop()
        if not alike:
            del self._by_size[sizes.pop(at)]
        return self._by_address.pop(key)

    def from_size(self, size: int = 0) -> Iterator[Block]:
        for at in range(bisect_left(self._sizes, size), len(self._sizes)):
            for key in reversed(self._by_size[self._sizes[at]]):
                yield self._by_address[key]
