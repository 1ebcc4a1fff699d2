"""The errors that explain a mismatch or a deadlock."""

import contextlib
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from harness._util.text import name_ranks, ranks_by_value, shorten, spans
from harness.collectives.calls import NEW_GROUP, RECV, SEND, Call
from harness.collectives.deadlocks import GATHER, Need
from harness.collectives.ledger import Page
from harness.errors import CollectiveMismatch, Deadlock
from harness.wire import frames

Error = TypeVar("Error", bound=BaseException)
Row = tuple[str, ...]

_HISTORY = 3
_MAX_ROWS = 16
_OPT_OUT = "verify=False turns this check off."
_TOO_OLD = "  (a call from too long ago for the ledger to name it)"
_ADVICE = {
    "collective": "Every member must make the same calls in the same order.",
    "root": "src and dst are global ranks; group_src and group_dst are ranks in the group.",
    "split sizes": "What one rank sends to another must be what that one expects from it.",
    "memory layout": "The backend matches elements in memory order. Call .contiguous() first.",
    "group's ranks": "Every rank must call new_group for every group, in the same order.",
    "calling line": "That is legal, but same_line=True forbids it.",
}


def mismatch(
    pages: Sequence[Page], members: Sequence[int], channel: int, position: int, subject: str
) -> CollectiveMismatch:
    sides = {rank: pages[rank].call_at(channel, position) for rank in members}
    rows = {rank: row(call) if call else ("(not there yet)", "") for rank, call in sides.items()}
    lines = [
        f"{name_ranks(members)} disagree on the {subject}, at their call {position + 1}:",
        table(("call", "at"), rows),
    ]
    history = []
    for earlier in range(max(0, position - _HISTORY), position):
        calls = {rank: pages[rank].call_at(channel, earlier) for rank in members}
        history.append(
            {rank: (f"{earlier + 1}: {c.describe()}", where(c)) for rank, c in calls.items() if c}
        )
    if any(history):
        lines += ["The last calls that they agreed on:", table(("call", "at"), *history)]
    lines.append(f"{_ADVICE.get(subject, 'Every member must pass the same.')} {_OPT_OUT}")
    return at_first_line(CollectiveMismatch("\n".join(lines)), sides)


def deadlock(
    pages: Sequence[Page], stuck: Mapping[int, list[Need]], ended: Collection[int], advice: str = ""
) -> Deadlock:
    needs = {rank: own[0] for rank, own in stuck.items()}
    absent = {rank for need in needs.values() for rank in need.absent}
    returned = sorted(absent.intersection(ended))
    rows: dict[int, Row] = {
        rank: (*row(need.call, with_group=True), name_ranks(need.absent))
        for rank, need in needs.items()
    }
    rows.update(dict.fromkeys(returned, ("(returned)", "", "")))
    names = {need.call.name for need in needs.values()}
    if returned:
        heading = f"{name_ranks(returned)} returned while {name_ranks(needs)} still waited:"
    else:
        heading = f"{name_ranks(needs)} wait for each other, and none can go on:"
    lines = [heading, table(("waits in", "at", "for"), rows), *_history(pages, rows)]
    lines.append(f"{advice or _advice(names, bool(returned))} {_OPT_OUT}")
    return at_first_line(Deadlock("\n".join(lines)), {r: need.call for r, need in needs.items()})


def left_unanswered(pages: Sequence[Page], needs: Mapping[int, list[Need]]) -> Deadlock:
    rows = {
        rank: (*row(own[0].call, with_group=True), name_ranks(own[0].absent))
        for rank, own in needs.items()
    }
    names = {own[0].call.name for own in needs.values()}
    lines = [
        "all ranks returned, but work is still pending and can never end:",
        table(("pending", "at", "never joined by"), rows) if rows else _TOO_OLD,
        *_history(pages, range(len(pages))),
        f"{_advice(names, True)} {_OPT_OUT}",
    ]
    return at_first_line(Deadlock("\n".join(lines)), {r: own[0].call for r, own in needs.items()})


def never_awaited(calls: Mapping[int, Call]) -> Deadlock:
    rows = {rank: row(call, with_group=True) for rank, call in calls.items()}
    lines = [
        "work was still pending when the body ended, because nothing waited for it:",
        table(("pending", "at"), rows),
        f"Keep the handle that the call returns, and call .wait() on it. {_OPT_OUT}",
    ]
    return at_first_line(Deadlock("\n".join(lines)), calls)


def latest_calls(pages: Sequence[Page]) -> str:
    """List each rank's last calls, which help to place a crash or a timeout."""
    by_rank = {
        r: [e.call for e in itertools.islice(p.latest(), _HISTORY)] for r, p in enumerate(pages)
    }
    return "\n".join(_calls_by_age("The last collectives of each rank:", by_rank))


def table(heading: Row, *sections: Mapping[int, Row]) -> str:
    """Lay out a table by rank. Ranks whose rows are equal share one."""
    rows = [("ranks", *heading)]
    for section in sections:
        merged = [(spans(ranks), *cells) for cells, ranks in ranks_by_value(section).items()]
        if len(merged) > _MAX_ROWS:
            merged[_MAX_ROWS:] = [("...", *[""] * len(heading))]
        rows += merged
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)


def where(call: Call) -> str:
    if call.line is None:
        return "" if call.name == GATHER else "inside torch"
    return place(*call.line)


def place(filename: str, line: int) -> str:
    with contextlib.suppress(FileNotFoundError):
        filename = filename.removeprefix(os.getcwd() + os.sep)
    return f"{filename}:{line}"


def at_first_line(error: Error, calls: Mapping[int, Call | None]) -> Error:
    """Point the traceback at the user's line, which is also how Hypothesis tells bugs apart."""
    for rank in sorted(calls):
        if (call := calls[rank]) and call.line:
            return error.with_traceback(frames.rebuild([frames.locate(*call.line)]))
    return error


def row(call: Call, with_group: bool = False) -> Row:
    is_grouped = with_group and not (call.is_point_to_point or call.name in (GATHER, NEW_GROUP))
    group = f" on group {spans(call.ranks)}" if is_grouped else ""
    backend = f" ({call.backend})" if call.backend else ""
    return shorten(call.describe(), 200) + group + backend, where(call)


def _history(pages: Sequence[Page], ranks: Collection[int]) -> list[str]:
    """Each rank's latest calls that all their members joined."""
    by_rank = {}
    for rank in ranks:
        joined = (
            entry.call
            for entry in pages[rank].latest()
            if all(pages[m].count(entry.channel) > entry.position for m in entry.call.members(rank))
        )
        by_rank[rank] = list(itertools.islice(joined, _HISTORY))
    return _calls_by_age("The last calls that they agreed on:", by_rank)


def _calls_by_age(heading: str, by_rank: Mapping[int, Sequence[Call]]) -> list[str]:
    """Tabulate the ranks' calls. ``by_rank`` holds each rank's, newest first."""
    sections = [
        {
            rank: row(calls[age], with_group=True)
            for rank, calls in by_rank.items()
            if age < len(calls)
        }
        for age in reversed(range(_HISTORY))
    ]
    if not any(sections):
        return []
    return [heading, table(("call", "at"), *sections)]


def _advice(names: set[str], someone_returned: bool) -> str:
    if NEW_GROUP in names:
        return "Every rank must call new_group, also the ranks outside the new group."
    if GATHER in names:
        return "Every rank must call world.gather, as well as the checks that compare ranks."
    if names <= {SEND, RECV}:
        if someone_returned:
            return "Every send needs a recv with the same peer and tag, and the other way round."
        return "Let one side send first, or use batch_isend_irecv. Check the peers and tags too."
    if someone_returned:
        return "Every member of a group must make the same number of calls on it."
    return "Every rank must reach its groups' calls in one common order."
