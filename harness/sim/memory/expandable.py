"""Expandable segments: address space in which pages are mapped as needed, and unmapped again."""

from collections.abc import Iterator

from harness.sim.memory.blocks import FREE, UNMAPPED, Block, Pool


def best_fit(pool: Pool, size: int, may_expand: bool) -> Block | None:
    """Choose a free block. One that could grow counts with the room that it has to grow into."""
    candidates = pool.from_size(size)
    if not may_expand:  # the setting has been turned off since
        return next((each for each in candidates if not each.segment.is_expandable), None)
    best = next(candidates)
    for other in candidates:
        if not best.segment.is_expandable or _reach(other) >= _reach(best):
            break
        best = other
    return best


def _reach(block: Block) -> int:
    return block.size + (block.next.size if block.next.state is UNMAPPED else 0)


def find_room(pool: Pool, size: int) -> Block | None:
    """Find the lowest run of free and unmapped blocks that is long enough, by its first block."""
    for unmapped in sorted(pool.unmapped, key=lambda block: block.address):
        first = unmapped.prev if unmapped.prev.state is FREE else unmapped
        if sum(block.size for block in _run_from(first)) >= size:
            return first
    return None


def _run_from(block: Block) -> Iterator[Block]:
    while block.state in (FREE, UNMAPPED):
        yield block
        block = block.next


def map_start(unmapped: Block, nbytes: int) -> Block:
    """Map the first bytes of a block, and return the free block that they are now a part of."""
    pool = unmapped.segment.pool
    mapped = Block(unmapped.address, nbytes, FREE, unmapped.prev, unmapped)
    unmapped.address += nbytes
    unmapped.size -= nbytes
    if not unmapped.size:
        unmapped.unlink()
        pool.unmapped.remove(unmapped)
    for neighbour in _merge(mapped):
        pool.remove(neighbour)
    pool.add(mapped)
    return mapped


def unmap_pages(block: Block, page: int) -> tuple[int, int]:
    """Unmap the whole pages within a free block, and return their address and size."""
    pool, base, end = block.segment.pool, block.segment.address, block.address + block.size
    first, last = block.address + (base - block.address) % page, end - (end - base) % page
    if first >= last:
        return first, 0
    pool.remove(block)
    if block.address < first:
        pool.add(Block(block.address, first - block.address, FREE, block.prev, block))
    if last < end:
        pool.add(Block(last, end - last, FREE, block, block.next))
    block.address, block.size, block.state = first, last - first, UNMAPPED
    for neighbour in _merge(block):
        pool.unmapped.remove(neighbour)
    pool.unmapped.append(block)
    return first, last - first


def _merge(block: Block) -> list[Block]:
    """Let a block take in the neighbours that are in its state, and return those."""
    taken = [each for each in (block.prev, block.next) if each.state is block.state]
    for each in taken:
        block.address, block.size = min(block.address, each.address), block.size + each.size
        each.unlink()
    return taken
