"""Looking inside running ranks: their stacks, and whether they are truly blocked."""

import os
import signal
import time
from collections.abc import Collection, Sequence

from harness import protocol
from harness._util import PACKAGE_ROOT
from harness.driver import threads
from harness.driver.process import RankProcess
from harness.wire.frames import Frame

_STACK_SECONDS = 2.0
_QUIET_SECONDS = 0.015
_MOST_THREADS = 98  # faulthandler leaves out those beyond 100, and one is the harness's own
_LEAK_CHECK = os.path.join(PACKAGE_ROOT, "rank", "memory.py")  # which sleeps, and waits for no peer
_TIMED_WAIT = os.path.join(PACKAGE_ROOT, "sim", "machine", "pending.py"), "wait_for_peers"
# Where the Python side of a rank stands while C++ waits for a collective.
_WAITING_PLACES = tuple(
    os.path.join("torch", *parts.split("/"))
    for parts in (
        "_ops.py",
        "autograd/graph.py",
        "distributed/distributed_c10d.py",
        "distributed/utils.py",
        "futures/__init__.py",
        "nn/parallel/distributed.py",
    )
)


def dump_stacks(processes: Sequence[RankProcess]) -> dict[int, list[list[Frame]]]:
    """Each rank's Python threads, untrimmed. It works without the GIL."""
    for process in processes:
        process.stack_text.clear()
        process.signal(protocol.STACK_SIGNAL)
        process.signal(signal.SIGCONT)  # a stopped process answers nothing
    give_up = time.monotonic() + _STACK_SECONDS
    size = -1
    while time.monotonic() < give_up:
        time.sleep(_QUIET_SECONDS)
        for process in processes:
            process.read_stacks()
        previous, size = size, sum(len(process.stack_text) for process in processes)
        if size == previous and all(p.stack_text or p.has_exited() for p in processes):
            break
    dumps = {process.rank: process.threads() for process in processes}
    for process in processes:
        process.stack_text.clear()
    return dumps


def are_blocked(
    processes: Sequence[RankProcess], ranks: Collection[int], unconfirmed: Collection[int]
) -> bool:
    """Whether nothing in ``ranks`` can make a call until one that it waits for ends.

    Each must sleep, with no other Python thread that could wake up and call. ``unconfirmed`` ranks
    have not said that they wait, so they must also stand where C++ waits, and the whole world must
    sleep: what they wait for might be a transfer that is merely slow.
    """
    suspects = [process for process in processes if process.rank in ranks]
    sleepers = processes if unconfirmed else suspects
    if None in (sent := [process.sent_if_asleep() for process in sleepers]):
        return False
    dumps = dump_stacks(suspects)
    for rank, dump in dumps.items():
        active = [frames for frames in dump if not threads.is_idle(frames)]
        if len(active) != 1 or len(dump) > _MOST_THREADS:
            return False
        place = active[0][-1].filename
        is_ours = place.startswith(PACKAGE_ROOT) and place != _LEAK_CHECK
        if any((each.filename, each.function) == _TIMED_WAIT for each in active[0]):
            return False
        if rank in unconfirmed and not (is_ours or place.endswith(_WAITING_PLACES)):
            return False
    if sent != [process.sent_if_asleep() for process in sleepers]:
        return False
    if all(len(dump) == 1 for dump in dumps.values()):
        return True
    # A thread that had just been woken still stood in its wait. By now it has left.
    return all(sorted(dump) == sorted(dumps[rank]) for rank, dump in dump_stacks(suspects).items())
