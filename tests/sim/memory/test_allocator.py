"""The caching allocator alone, held against a plain model of torch's rules."""

import collections
import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.sim.memory.allocator import Allocator
from harness.sim.memory.settings import MIB, Settings, parse


class Gpu:
    def __init__(self, capacity):
        self.free, self.address, self.ended = capacity, 1 << 40, collections.Counter()

    def take(self, nbytes):
        fits = nbytes <= self.free
        self.free -= nbytes * fits
        return fits

    def give_back(self, nbytes):
        self.free += nbytes

    def address_for(self, nbytes):
        self.address -= nbytes
        return self.address

    def progress(self, stream):
        return self.ended[stream]


def make(text="", capacity=1024 * MIB):
    allocator = Allocator(Gpu(capacity), capacity)
    allocator.settings = parse(text, Settings())
    return allocator


def round_up(size, step):
    return -(-size // step) * step


@dataclasses.dataclass(eq=False)
class Piece:
    address: int
    size: int
    segment: tuple  # its address and size, its stream, and whether it is small
    state: str = "free"
    requested: int = 0


class Model:
    """One flat list of pieces, searched from end to end. Counters are read off it."""

    def __init__(self, capacity, max_split):
        self.gpu, self.max_split, self.pieces = Gpu(capacity), max_split, []

    def allocate(self, nbytes, stream):
        size = round_up(nbytes, 512)
        pool = stream, size <= MIB
        free = sorted(self.free_in(pool), key=lambda each: (each.size, each.address))
        best = next((each for each in free if each.size >= size), None)
        most = self.max_split if size < self.max_split else size + 20 * MIB
        if (best is None or best.size >= most) and (best := self.grow(size, pool, free)) is None:
            return None
        rest = best.size - size
        if rest >= 512 if size <= MIB else rest > MIB and size < self.max_split:
            self.pieces.append(Piece(best.address + size, rest, best.segment))
            best.size = size
        best.state, best.requested = "allocated", nbytes
        return best

    def free_in(self, pool):
        return [each for each in self.pieces if each.state == "free" and each.segment[2:] == pool]

    def grow(self, size, pool, free):
        nbytes = 2 * MIB if pool[1] else 20 * MIB if size < 10 * MIB else round_up(size, 2 * MIB)
        if self.gpu.free < nbytes:
            needed = max(size, self.max_split)
            oversize = [each for each in free if self.max_split <= each.size == each.segment[1]]
            for each in [big for big in oversize if big.size >= needed][:1] or oversize[::-1]:
                if needed > 0:
                    self.release(each)
                    needed -= each.size
            if needed > 0 or self.gpu.free < nbytes:
                self.empty_cache()
        if not self.gpu.take(nbytes):
            return None
        address = self.gpu.address_for(nbytes)
        self.pieces.append(Piece(address, nbytes, (address, nbytes, *pool)))
        return self.pieces[-1]

    def free(self, piece):
        piece.state = "free"
        for other in self.free_in(piece.segment[2:]):
            ends = piece.address + piece.size, other.address + other.size
            touches = other.address == ends[0] or piece.address == ends[1]
            if touches and other.segment == piece.segment:
                piece.address = min(piece.address, other.address)
                piece.size += other.size
                self.pieces.remove(other)

    def finish_waits(self):
        for piece in [each for each in self.pieces if each.state == "waiting"]:
            self.free(piece)

    def release(self, piece):
        self.pieces.remove(piece)
        self.gpu.give_back(piece.size)

    def empty_cache(self):
        self.finish_waits()
        for piece in [p for p in self.pieces if p.state == "free" and p.size == p.segment[1]]:
            self.release(piece)

    def counters(self, sizes):
        own = [each for each in self.pieces if each.segment[3] in sizes]
        active = [each for each in own if each.state != "free"]
        lists = {
            ("allocation", "allocated_bytes"): [p.size for p in own if p.state == "allocated"],
            ("active", "active_bytes"): [each.size for each in active],
            ("segment", "reserved_bytes"): [each[1] for each in {p.segment for p in own}],
            ("inactive_split", "inactive_split_bytes"): [
                each.size for each in own if each.state == "free" and each.size < each.segment[1]
            ],
        }
        counts = {names[0]: len(each) for names, each in lists.items()}
        totals = {names[1]: sum(each) for names, each in lists.items()}
        return counts | totals | {"requested_bytes": sum(each.requested for each in active)}


sizes = st.builds(
    lambda mib, odd: max(1, int(mib * MIB) + odd),
    st.sampled_from([0, 0.25, 0.5, 1, 1.5, 3, 9, 10, 11, 19, 20, 31, 32, 33, 45, 64]),
    st.sampled_from([0, 0, -1, 1, 513]),
)
allocations = st.tuples(st.just("allocate"), sizes, st.integers(0, 1))
frees = st.tuples(st.just("free"), st.integers(0, 99), st.sampled_from([False, False, True]))
others = st.tuples(st.sampled_from(["empty_cache", "synchronize"]), st.none(), st.none())
programs = st.lists(st.one_of(allocations, allocations, frees, others), min_size=20, max_size=80)
POOLS = {"all": (True, False), "small_pool": (True,), "large_pool": (False,)}


@settings(max_examples=max(100, settings().max_examples))
@given(programs, st.sampled_from([None, 32]), st.sampled_from([100, 300]))
def test_it_agrees_with_the_model(program, max_split, capacity):
    allocator = make(f"max_split_size_mb:{max_split}" if max_split else "", capacity * MIB)
    model, live = Model(capacity * MIB, (max_split or 10**9) * MIB), []
    tick, peak = 0, 0
    for step, first, second in program:
        if step == "allocate":
            if allocator._driver.ended["side"] == tick:
                model.finish_waits()
            block, piece = allocator.allocate(first, second), model.allocate(first, second)
            assert (block and (block.address, block.size)) == (
                piece and (piece.address, piece.size)
            )
            live += [(block, piece)] if block else []
        elif step == "free" and live:
            block, piece = live.pop(first % len(live))
            if second:
                is_idle = allocator._driver.ended["side"] == tick
                if is_idle and allocator.awaiting:  # the model tells only "all" from "none"
                    allocator.empty_cache(), model.empty_cache()
                allocator.free(block, {"side": (tick := tick + 1)})
                piece.state = "waiting"
            else:
                allocator.free(block), model.free(piece)
        elif step == "empty_cache":
            allocator.empty_cache(), model.empty_cache()
        elif step == "synchronize":
            allocator._driver.ended["side"] = tick
        counters = allocator.counters.as_dict()
        for pool, kinds in POOLS.items():
            for name, expected in model.counters(kinds).items():
                counter = counters[name][pool]
                assert counter["current"] == expected == counter["allocated"] - counter["freed"]
        peak = max(peak, model.counters(POOLS["all"])["allocated_bytes"])
        assert counters["allocated_bytes"]["all"]["peak"] == peak


@settings(max_examples=max(100, settings().max_examples))
@given(programs)
def test_expandable_segments_keep_only_the_pages_in_use(program):
    allocator, live = make("expandable_segments:True", 300 * MIB), []
    for step, first, second in program:
        if step == "allocate" and (block := allocator.allocate(first, second)):
            assert block.size == round_up(first, 512)
            live.append(block)
        elif step == "free" and live:
            allocator.free(live.pop(first % len(live)))
        elif step == "empty_cache":
            allocator.empty_cache()
            pages = set()
            for block in live:
                size, start = (2 if block.size <= MIB else 20) * MIB, block.segment.address
                ends = block.address - start, block.address + block.size - 1 - start
                pages |= {(start, at, size) for at in range(ends[0] // size, ends[1] // size + 1)}
            assert allocator.reserved == sum(size for *_, size in pages)
        assert allocator.reserved == 300 * MIB - allocator._driver.free
        spans = sorted((block.address, block.address + block.size) for block in live)
        assert all(end <= start for (_, end), (start, _) in zip(spans, spans[1:], strict=False))  # noqa: RUF007


def test_an_expandable_segment_grows_at_its_free_end():
    allocator = make("expandable_segments:True")
    for mib in (30, 50, 70):
        allocator.free(allocator.allocate(mib * MIB, 0))
    assert (allocator.reserved, allocator.events["num_device_alloc"]) == (80 * MIB, 3)


@pytest.mark.parametrize(
    ("text", "request_", "block"),
    [
        ("4", 1200 * 1024, 1280 * 1024),
        ("4", 2 * MIB, 2 * MIB),
        ("4", 1100, 1536),
        ("[256:1,512:2,>:4]", 300 * MIB + 1, 300 * MIB + 512),
        ("[256:1,512:2,>:4]", 600 * MIB, 768 * MIB),
        ("[256:1,512:2,>:4]", 1100 * MIB, 1280 * MIB),
    ],
)
def test_rounding_to_divisions(text, request_, block):
    assert make(f"roundup_power2_divisions:{text}", 1 << 32).allocate(request_, 0).size == block


@pytest.mark.parametrize(("threshold", "left"), [("", [40, 60, 70, 80]), ("0.5", [60, 70, 80])])
def test_garbage_collection_frees_the_longest_idle(threshold, left):
    allocator = make(threshold and f"garbage_collection_threshold:{threshold}")
    allocator.limit = 300 * MIB
    old, recent = allocator.allocate(40 * MIB, 0), allocator.allocate(60 * MIB, 0)
    allocator.free(old)
    allocator.allocate(70 * MIB, 0)
    allocator.free(recent)
    allocator.allocate(80 * MIB, 0)
    assert [segment.size // MIB for segment in allocator.segments] == left
