"""Saying where the ranks of a job are, when it stands still and no deadlock can be proved."""

from collections.abc import Mapping, Sequence

from harness.collectives.in_driver import reports
from harness.collectives.ledger import Page
from harness.driver import stacks
from harness.errors import RankTimeout
from harness.wire.frames import Frame

Threads = Mapping[int, list[list[Frame]]]  # by rank, with its main thread first
# In pdb and its kin, and in debugpy and PyCharm.
_WAITS_FOR_USER = ("user_line", "user_return", "user_call", "user_exception", "do_wait_suspend")


def is_being_debugged(threads: Threads) -> bool:
    return any(
        frame.function in _WAITS_FOR_USER
        or (frame.function == "interaction" and frame.filename.endswith("pdb.py"))
        for of_rank in threads.values()
        for frames in of_rank
        for frame in frames
    )


def places(threads: Threads, pages: Sequence[Page], seconds: float, timeout: float) -> str:
    rows: dict[int, reports.Row] = {}
    for rank, of_rank in threads.items():
        entry = pages[rank].awaited()
        if entry is None:
            rows[rank] = "no collective", _place(of_rank)
        else:  # it may wait at a later line, or at its exit
            rows[rank] = reports.row(entry.call)
    return (
        f"nothing has moved for {seconds:g} s. It fails after {timeout:g} s (--timeout).\n"
        + reports.table(("waits in", "at"), rows)
    )


def timed_out(threads: Threads, pages: Sequence[Page], timeout: float) -> RankTimeout:
    lines = [f"no rank has computed, read or written for {timeout:g} s.", *stacks.describe(threads)]
    lines += [reports.latest_calls(pages), "If the job is meant to idle, raise --timeout."]
    return RankTimeout("\n".join(filter(None, lines)))


def _place(of_rank: list[list[Frame]]) -> str:
    """Find the main thread's innermost line that is not torch's or Python's."""
    if not of_rank:
        return "it did not answer"
    from harness._util.callers import is_machinery  # late, since it imports torch

    frames = stacks.trim(of_rank[0])
    own = [each for each in frames if not is_machinery(each.filename)]
    frame = (own or frames)[-1]
    return reports.place(frame.filename, frame.line)
