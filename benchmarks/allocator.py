"""The simulated caching allocator: its speed, and how well it predicts real GPUs' snapshots.

    python benchmarks/allocator.py [SNAPSHOT.pickle ...]

A snapshot must have a trace, from ``torch.cuda.memory._record_memory_history``. The trace is wound
back to its start and replayed. Only the addresses of new segments, which the driver chooses, are
taken from it.
"""

import bisect
import collections
import pickle
import random
import sys
import time
from pathlib import Path

from measuring import print_table, verdict

from harness.sim.memory.allocator import LARGEST_SMALL_BLOCK, Allocator
from harness.sim.memory.blocks import ALLOCATED, DEFAULT_POOL, Block, Pool, Segment
from harness.sim.memory.settings import MIB, Settings, parse

TARGET_MICROSECONDS = 5


class Driver:
    """A GPU with no end, which hands out the given addresses first."""

    def __init__(self):
        self.addresses, self.last = collections.deque(), 1 << 60

    def take(self, nbytes):
        return True

    def give_back(self, nbytes):
        pass

    def address_for(self, nbytes):
        self.last -= nbytes
        return self.addresses.popleft() if self.addresses else self.last


class PlainData(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(
            f"a snapshot is plain data, and this one names {module}.{name}"
        )


def wind_back(snapshot, device):
    """Return the segments and the requests, by address, from before the trace."""
    own = [each for each in snapshot["segments"] if each["device"] == device]
    segments = {each["address"]: (each["total_size"], each["stream"]) for each in own}
    live = {
        block["address"]: (block["requested_size"], block["size"])
        for each in own
        for block in each["blocks"]
        if block["state"] != "inactive"
    }
    for event in reversed(snapshot["device_traces"][device]):
        action, address = event["action"], event.get("addr")
        if action == "alloc":
            del live[address]
        elif action == "free_completed":
            live[address] = event["size"], None
        elif action == "segment_alloc":
            del segments[address]
        elif action == "segment_free":
            segments[address] = event["size"], event["stream"]
    return segments, live


def restore(allocator, segments, live):
    """Build that state inside the allocator. Return its blocks by address."""
    blocks, addresses = {}, sorted(live)
    for start, (size, stream) in segments.items():
        key = DEFAULT_POOL, stream, size == 2 * MIB
        pool = allocator._pools.setdefault(key, Pool(*key))
        segment = Segment(start, size, pool, False)
        allocator.segments[segment], allocator.reserved = None, allocator.reserved + size
        inside = addresses[bisect.bisect_left(addresses, start) :]
        inside = inside[: bisect.bisect_left(inside, start + size)]
        segment.next.unlink()
        at = start
        for address, limit in zip(inside, [*inside[1:], start + size], strict=False):
            if address > at:
                pool.add(Block(at, address - at, "inactive", segment.prev, segment))
            requested, known = live[address]
            length = known or allocator.settings.rounded(requested)
            # A trace has no block sizes. A gap too small to be split off is taken for the block's.
            if not (known or pool.is_small) and limit - address - length <= LARGEST_SMALL_BLOCK:
                length = limit - address
            block = blocks[address] = Block(address, length, ALLOCATED, segment.prev, segment)
            block.requested, at = requested, address + length
        if at < start + size:
            pool.add(Block(at, start + size - at, "inactive", segment.prev, segment))
    return blocks


def replay(path):
    snapshot = PlainData(path.open("rb")).load()
    traces = snapshot["device_traces"]
    trace = traces[device := max(range(len(traces)), key=lambda at: len(traces[at]))]
    allocator = Allocator(driver := Driver(), 1 << 50)
    text = snapshot.get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF", "")
    allocator.settings = parse(text, Settings())
    if allocator.settings.expandable_segments:
        raise SystemExit(f"{path}: a trace with expandable segments cannot be wound back here.")
    blocks = restore(allocator, *wind_back(snapshot, device))
    made, counts, first_miss, last_action = [], collections.Counter(), "", None
    allocator.record = lambda action, *event: action == "segment_alloc" and made.append(event[:2])
    for number, event in enumerate(trace):
        action = event["action"]
        if action == "segment_alloc":
            driver.addresses.append(event["addr"])
        elif action == "segment_free" and last_action != action:
            allocator.empty_cache()
        elif action == "free_completed":
            allocator.free(blocks.pop(event["addr"]))
        elif action == "alloc":
            block = blocks[event["addr"]] = allocator.allocate(event["size"], event["stream"])
            driver.addresses.clear()
            counts[is_right := block.address == event["addr"]] += 1
            if not (is_right or first_miss):
                first_miss = f"event {number}, {event['size']:,} bytes"
        last_action = action
    real = [(each["addr"], each["size"]) for each in trace if each["action"] == "segment_alloc"]
    left = {(s["address"], s["total_size"]) for s in snapshot["segments"] if s["device"] == device}
    ours = {(segment.address, segment.size) for segment in allocator.segments}
    return (
        path.stem.removesuffix("_memory_snapshot"),
        (counts[True], counts.total()),
        (len(set(made) & set(real)), len(real)),
        len(ours ^ left),
        first_miss,
    )


def microseconds(live_blocks, rounds=30, batch=1000):
    """Time allocations and frees of mixed sizes, among live blocks with gaps between them."""
    allocator, draw = Allocator(Driver(), 1 << 50), random.Random(0)
    sizes = [int(2 ** draw.uniform(8, 26)) for _ in range(200)]
    live = [allocator.allocate(draw.choice(sizes), 0) for _ in range(live_blocks * 5 // 4)]
    for block in live[::5]:
        allocator.free(block)
    best = [float("inf")] * 2
    for _ in range(rounds):
        requests, start = draw.choices(sizes, k=batch), time.perf_counter()
        blocks = [allocator.allocate(nbytes, 0) for nbytes in requests]
        middle = time.perf_counter()
        for block in blocks:
            allocator.free(block)
        best = [*map(min, best, (middle - start, time.perf_counter() - middle))]
    return [each / batch * 1e6 for each in best]


def main():
    rows = []
    for live_blocks in (100, 100_000):
        allocation, free = microseconds(live_blocks)
        is_met = allocation < TARGET_MICROSECONDS
        rows.append((f"{live_blocks:,}", f"{allocation:.1f} µs", f"{free:.1f} µs", verdict(is_met)))
    print_table(("live blocks", "allocation", "free", f"under {TARGET_MICROSECONDS} µs"), rows)
    if results := [replay(Path(each)) for each in sys.argv[1:]]:
        totals = [tuple(map(sum, zip(*(r[at] for r in results), strict=True))) for at in (1, 2)]
        results.append(("all", *totals, sum(each[3] for each in results), ""))
        shown = [
            (a, "{:,} of {:,}".format(*b), "{:,} of {:,}".format(*c), *d) for a, b, c, *d in results
        ]
        header = (
            "snapshot",
            "right addresses",
            "right new segments",
            "segments differ",
            "first miss",
        )
        print_table(header, shown)


if __name__ == "__main__":
    main()
