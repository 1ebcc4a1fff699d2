"""CUDA's caching allocator, by the rules of torch's CUDACachingAllocator.cpp. It uses no torch.

It works on numbers alone, and its addresses have nothing to do with the host's. It is for one
thread at a time.
"""

import collections
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Protocol

from harness.sim.memory import expandable
from harness.sim.memory.blocks import (
    ALLOCATED,
    AWAITING,
    DEFAULT_POOL,
    FREE,
    UNMAPPED,
    Block,
    Pool,
    PoolId,
    Segment,
)
from harness.sim.memory.counters import BATCH, Counters, row
from harness.sim.memory.settings import MIB, SMALLEST_BLOCK, Settings

LARGEST_SMALL_BLOCK = MIB
_SMALL_SEGMENT = _SEGMENT_STEP = 2 * MIB
_NEEDS_OWN_SEGMENT = 10 * MIB
EVENTS = (
    *("num_alloc_retries", "num_ooms", "num_sync_all_streams"),
    *("num_device_alloc", "num_device_free", "num_oom_rejections"),
)


class Driver(Protocol):
    """What the allocator needs of CUDA."""

    def take(self, nbytes: int) -> bool:
        """Take memory from the GPU, if it has that much."""

    def give_back(self, nbytes: int) -> None: ...

    def address_for(self, nbytes: int) -> int: ...

    def progress(self, stream: Any) -> int:
        """Return the tick up to which a stream's work has surely ended."""


class PrivatePool:
    """The state of a ``MemPool`` on one device."""

    def __init__(self, use_on_oom: bool = False, no_split: bool = False) -> None:
        self.use_on_oom, self.no_split = use_on_oom, no_split
        self.users = 0  # its memory is given back only when there are none
        self.counters = Counters()  # of its segments


class Allocator:
    """One process's allocator on one GPU.

    Unless it ``caches``, each block has a segment of exactly its size, which goes with it.
    """

    def __init__(self, driver: Driver, capacity: int, caches: bool = True) -> None:
        self.settings = Settings()
        self.limit: int | None = None  # on reserved memory, from a fraction
        self.allocated = self.reserved = 0
        self.counters = Counters()
        self.events = dict.fromkeys(EVENTS, 0)
        self.segments: dict[Segment, None] = {}
        self.private_pools: dict[PoolId, PrivatePool] = collections.defaultdict(PrivatePool)
        self.awaiting: dict[Hashable, collections.deque[tuple[int, Block]]] = {}  # by stream
        self.record: Callable[[str, int, int, Pool], None] | None = None
        """Gets each action for a snapshot's trace, with its address and size."""
        self._driver, self._capacity, self._caches = driver, capacity, caches
        self._pools: dict[tuple[PoolId, Hashable, bool], Pool] = {}
        self._rows = self.counters.rows
        self._has_expanded = False

    def allocate(
        self, nbytes: int, stream: Hashable, pool_id: PoolId = DEFAULT_POOL
    ) -> Block | None:
        """Return a block for that many bytes, at least 1, or None if there is no room."""
        if self.awaiting:
            self._reclaim(self._driver.progress)
        settings = self.settings
        size = settings.rounded(nbytes) if settings.divisions else nbytes + -nbytes % SMALLEST_BLOCK
        key = pool_id, stream, (is_small := size <= LARGEST_SMALL_BLOCK)
        pool = self._pools.get(key) or self._pools.setdefault(key, Pool(*key))
        if settings.max_split_size == sys.maxsize and not self._has_expanded:  # as usual
            free = pool.take_best_fit(size)
        elif (free := self._cached(pool, size)) is not None:
            pool.remove(free)
        if free is None:
            if (free := self._grow(pool, size)) is None:
                self.events["num_ooms"] += 1
                return None
            pool = free.segment.pool  # another, if that has lent it
            pool.remove(free)
        rest, was_split = free.size - size, free.prev is not free.next
        if is_small or settings.expandable_segments:
            splits = rest >= SMALLEST_BLOCK
        else:
            splits = rest > LARGEST_SMALL_BLOCK and size < settings.max_split_size
        if splits and (pool.id is DEFAULT_POOL or not self.private_pools[pool.id].no_split):
            block = Block(free.address, size, ALLOCATED, free.prev, free)
            free.address += size
            free.size = rest
            pool.add(free)
            idle, idle_bytes = (0, -size) if was_split else (1, rest)
        else:
            block = Block(free.address, size := free.size, ALLOCATED, free.prev, free.next)
            idle, idle_bytes = (-1, -size) if was_split else (0, 0)
        if block.segment.is_expandable:  # whose free pages can always be given back
            idle = idle_bytes = 0
        block.requested = nbytes
        self.allocated += size
        is_oversize = size >= settings.max_split_size
        self._rows += row(
            is_small, 1, size, 1, size, nbytes, idle, idle_bytes, 0, 0, is_oversize, 0
        )
        if len(self._rows) > BATCH:
            self.counters.add_up()
        if self.record is not None:
            self.record("alloc", block.address, nbytes, pool)
        return block

    def free(self, block: Block, ticks: Mapping[Any, int] | None = None) -> None:
        """Free a block. It comes back once each of those other streams has got to its tick."""
        size, pool = block.size, block.segment.pool
        self.allocated -= size
        is_oversize = size >= self.settings.max_split_size
        if self.record is not None:
            self.record("free_requested", block.address, block.requested, pool)
        if not (ticks and self._caches):
            self._put_back(block, 1, is_oversize)
            return
        self._rows += row(pool.is_small, -1, -size, 0, 0, 0, 0, 0, 0, 0, -is_oversize, 0)
        block.state, block.waits = AWAITING, len(ticks)
        for stream, tick in ticks.items():
            self.awaiting.setdefault(stream, collections.deque()).append((tick, block))

    def empty_cache(self, pool_id: PoolId | None = None) -> None:
        """Give the driver all segments and pages that hold nothing, or those of one pool."""
        self.events["num_sync_all_streams"] += 1
        self._reclaim(None)
        for pool in self._pools.values():
            is_kept = pool.id is not DEFAULT_POOL and self.private_pools[pool.id].users > 0
            if pool_id in (None, pool.id) and not is_kept:
                for block in list(pool.from_size()):
                    if block.segment.is_expandable:
                        self._unmap(block)
                    elif not block.is_split:
                        self._release(block)
        in_use = {segment.pool for segment in self.segments}
        self._pools = {key: pool for key, pool in self._pools.items() if pool in in_use}

    def blocks(self) -> Iterator[Block]:
        return (block for segment in self.segments for block in segment.blocks())

    def all_counters(self) -> list[Counters]:
        return [self.counters, *(pool.counters for pool in self.private_pools.values())]

    def segment_size(self, nbytes: int) -> int:
        """Return what a request would take from the driver."""
        size = self.settings.rounded(nbytes)
        if size < _NEEDS_OWN_SEGMENT:
            shared = self._page_size(size <= LARGEST_SMALL_BLOCK)
            return shared if self._caches else size
        rest = -size % _SEGMENT_STEP
        return size + rest if self._caches or rest <= LARGEST_SMALL_BLOCK else size

    # Finding a block

    def _cached(self, pool: Pool, size: int) -> Block | None:
        pool.requests += 1
        block, settings = next(pool.from_size(size), None), self.settings
        if block is not None and block.segment.is_expandable:
            block = expandable.best_fit(pool, size, settings.expandable_segments)
        if block is None or block.size < settings.max_split_size:
            return block
        # An oversize block is never split, so it serves only a request of nearly its size.
        is_close = block.size < size + settings.max_non_split_rounding
        return block if is_close and size >= settings.max_split_size else None

    def _grow(self, pool: Pool, size: int) -> Block | None:
        """Get more from the driver. Before giving up, give it back what is cached."""
        if self.limit is not None and self.settings.garbage_collection_threshold:
            self._collect_garbage(int(self.limit * self.settings.garbage_collection_threshold))
        block = self._new_memory(pool, size) or self._borrow(pool, size)
        if block is None and self._release_oversize(pool, size):
            block = self._new_memory(pool, size)
        if block is None:
            self.empty_cache()
            self._pools[pool.id, pool.stream, pool.is_small] = pool
            self.events["num_alloc_retries"] += 1
            block = self._new_memory(pool, size)
        return block

    def _borrow(self, pool: Pool, size: int) -> Block | None:
        """Look in the private pools that were made with ``use_on_oom``."""
        for pool_id, private in self.private_pools.items():
            lender = self._pools.get((pool_id, pool.stream, pool.is_small))
            may_lend = private.use_on_oom and pool.id is DEFAULT_POOL
            if may_lend and lender and (block := self._cached(lender, size)):
                return block
        return None

    def _new_memory(self, pool: Pool, size: int) -> Block | None:
        nbytes = self.segment_size(size)
        if self.limit is not None and self.reserved + nbytes > self.limit:
            return None
        if self.settings.expandable_segments and self._caches:
            return self._expand(pool, size)
        if not self._driver.take(nbytes):
            return None
        segment = self._add_segment(pool, nbytes, is_expandable=False)
        pool.add(segment.next)
        self._count("segment_alloc", segment.address, nbytes, pool, 1)
        return segment.next

    def _expand(self, pool: Pool, size: int) -> Block | None:
        page, self._has_expanded = self._page_size(pool.is_small), True
        if (block := expandable.find_room(pool, size)) is None:
            span = max(self._capacity * 9 // 8, size)
            block = self._add_segment(pool, span + -span % page, is_expandable=True).next
            pool.unmapped.append(block)
        while block.state is UNMAPPED or block.size < size:
            gap, missing = (
                (block, size) if block.state is UNMAPPED else (block.next, size - block.size)
            )
            address, nbytes = gap.address, min(gap.size, missing + -missing % page)
            if not self._driver.take(nbytes):
                return None
            block = expandable.map_start(gap, nbytes)
            self._count("segment_map", address, nbytes, pool, 0)
        return block

    def _add_segment(self, pool: Pool, nbytes: int, is_expandable: bool) -> Segment:
        segment = Segment(self._driver.address_for(nbytes), nbytes, pool, is_expandable)
        self.segments[segment] = None
        return segment

    def _page_size(self, is_small: bool) -> int:
        return _SMALL_SEGMENT if is_small else self.settings.large_segment_size

    # Taking blocks back

    def _reclaim(self, progress: Callable[[Any], int] | None) -> None:
        """Put back the blocks whose streams have got far enough. With no ``progress``, all."""
        for stream, queue in list(self.awaiting.items()):
            ended = queue[-1][0] if progress is None else progress(stream)
            while queue and queue[0][0] <= ended:
                block = queue.popleft()[1]
                block.waits -= 1
                if not block.waits:
                    self._put_back(block, 0, False)
            if not queue:
                del self.awaiting[stream]

    def _put_back(self, block: Block, allocations: int, is_oversize: bool) -> None:
        """Return a block to its pool, merged with its free neighbours."""
        size, segment, before, after = block.size, block.segment, block.prev, block.next
        pool, merged, merged_bytes = segment.pool, 0, 0
        del block.prev, block.next  # or whoever keeps it as a record would keep its neighbours
        block.state, address = FREE, block.address
        if before.state is FREE:
            pool.remove(before)
            address, merged, merged_bytes, before = before.address, 1, before.size, before.prev
        if after.state is FREE:
            pool.remove(after)
            merged, merged_bytes, after = merged + 1, merged_bytes + after.size, after.next
        pool.add(free := Block(address, size + merged_bytes, FREE, before, after))
        if segment.is_expandable:
            idle = idle_bytes = 0
        else:
            idle, idle_bytes = (-merged, -merged_bytes) if before is after else (1 - merged, size)
        self._rows += row(
            pool.is_small, -allocations, -allocations * size, -1, -size, -block.requested,
            idle, idle_bytes, 0, 0, -is_oversize, 0,
        )  # fmt: skip
        if self.record is not None:
            self.record("free_completed", block.address, block.requested, pool)
        if not self._caches:
            self._release(free)

    # Giving memory back to the driver

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        """Release one oversize block that is large enough, or else the largest until they are."""
        needed = max(size, self.settings.max_split_size)
        oversize = [
            block
            for block in pool.from_size(self.settings.max_split_size)
            if not (block.segment.is_expandable or block.is_split)
        ]
        for block in [each for each in oversize if each.size >= needed][:1] or reversed(oversize):
            self._release(block)
            if (needed := needed - block.size) <= 0:
                return True
        return False

    def _collect_garbage(self, threshold: int) -> None:
        """Release the large segments that have been idle longer than most, down to a threshold."""
        ages = {
            block: pool.requests - block.idle_since
            for pool in self._pools.values()
            if pool.id is DEFAULT_POOL and not pool.is_small
            for block in pool.from_size()
            if not (block.is_split or block.segment.is_expandable)
        }
        while ages and self.reserved > threshold:
            mean = sum(ages.values()) / len(ages)
            for block in [each for each, age in ages.items() if age >= mean]:
                self._release(block)
                del ages[block]

    def _release(self, block: Block) -> None:
        pool = block.segment.pool
        pool.remove(block)
        del self.segments[block.segment]
        self._driver.give_back(block.size)
        self._count("segment_free", block.address, -block.size, pool, -1)

    def _unmap(self, block: Block) -> None:
        segment = block.segment
        address, nbytes = expandable.unmap_pages(block, self._page_size(segment.pool.is_small))
        if nbytes:
            self._driver.give_back(nbytes)
            self._count("segment_unmap", address, -nbytes, segment.pool, 0)
        if block.state is UNMAPPED and not block.is_split:
            segment.pool.unmapped.remove(block)
            del self.segments[segment]

    def _count(self, action: str, address: int, change: int, pool: Pool, segments: int) -> None:
        self.reserved += change
        self.events["num_device_alloc" if change > 0 else "num_device_free"] += 1
        oversize = segments * (abs(change) >= self.settings.max_split_size)
        self._rows += (new := row(pool.is_small, *[0] * 7, segments, change, 0, oversize))
        if pool.id is not DEFAULT_POOL:
            self.private_pools[pool.id].counters.rows += new
        if self.record is not None:
            self.record(action, address, abs(change), pool)
