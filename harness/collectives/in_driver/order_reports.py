"""The errors and the warning that explain a bad order of NCCL calls."""

import itertools
import string
from collections.abc import Mapping, Sequence

from harness._util.text import name_ranks, ranks_by_value, spans
from harness.collectives.calls import Call
from harness.collectives.in_driver import reports
from harness.collectives.launches import MAKING, Kind
from harness.collectives.ledger import DESTROY, DEVICE, Page
from harness.collectives.replay import Pending, Wait
from harness.errors import Deadlock

_BUFFERS = (
    "It hangs only sometimes: a small send, or the sending side of a small collective, may be "
    "buffered and end early. Whether it is depends on the size, the hardware and NCCL's version."
)
_ONE_COMMUNICATOR = (
    "NCCL runs the calls of one communicator one at a time, in the order of issue, whatever their "
    "streams. A send or recv outside a batch blocks those behind it, even as isend or irecv."
)
_WAITS = (
    "A call that is not async, and wait(), hold back what follows on the current stream. Once the "
    "host has waited too, as in item(), synchronize() or a barrier, they hold back everything."
)
_LAZY = (
    "This group has no device_id, so its first collective or batch blocks the host until all its "
    "ranks have made one, and so does the first send or recv between two ranks."
)
_BATCH = (
    "Put the sends and receives of one exchange into one batch_isend_irecv, or let one side "
    "send first and the other receive first."
)
_COMMON_ORDER = "Make every rank issue these calls in one common order."


def deadlock(cycle: Sequence[Wait], hazard: str) -> Deadlock:
    ranks = name_ranks({wait.rank for wait in cycle})
    verb = "would" if _is_certain(cycle) else "may"
    lines = [f"on NCCL, {ranks} {verb} wait for each other for ever:", _table(cycle)]
    return _error([*lines, _explanation(cycle), _opt_out(hazard)], cycle)


def real_hang(stuck: Mapping[int, Page], cycle: Sequence[Wait]) -> str:
    """The advice for ranks that really wait for each other, if NCCL's order has a part in it."""
    goals = {rank: goal for rank, page in stuck.items() if (goal := _goal_of(page))}
    lines = [f"On {name_ranks(ranks)}, {goal}" for goal, ranks in ranks_by_value(goals).items()]
    if cycle:
        lines.append(_explanation(cycle))
    elif lines:
        lines.append(_COMMON_ORDER)
    return "\n".join(lines)


def _goal_of(page: Page) -> str:
    if page.goal == DEVICE:
        return "that is inside synchronize(), which waits for every call on the device."
    if page.goal == DESTROY:
        return "that is inside destroy_process_group(), which waits for every call of the group."
    return ""


def _explanation(cycle: Sequence[Wait]) -> str:
    """Why each launch holds the next one back, how sure that is, and the fix."""
    causes = dict.fromkeys(_cause(wait.waiter, held.other) for held, wait in _steps(cycle))
    has_messages = any(wait.call.is_point_to_point for wait in cycle)
    has_collectives = not all(wait.call.is_point_to_point for wait in cycle)
    fix = " ".join([_COMMON_ORDER] * has_collectives + [_BATCH] * has_messages)
    return "\n".join([*causes, *([] if _is_certain(cycle) else [_BUFFERS]), fix])


def never_met(waits: Sequence[Wait], hazard: str) -> Deadlock:
    """Report messages that the ledger has matched, but that NCCL would not."""
    rows = {}
    for wait in reversed(waits):
        absent = {each.peer for each in waits if each.waiter is wait.waiter}
        is_single = wait.waiter.launch.kind in (Kind.SINGLE, Kind.MAKE_PAIR)
        call, place = reports.row(wait.call)
        rows[wait.rank] = call + ("" if is_single else ", batched"), place, name_ranks(absent)
    lines = [
        f"on NCCL, {name_ranks(rows)} would wait for ever:",
        reports.table(("waits in", "at", "for"), dict(sorted(rows.items()))),
    ]
    if any(wait.waiter.launch.kind == Kind.MAKE_GROUP for wait in waits):
        lines.append(
            "This group has no device_id, so if batch_isend_irecv is its first call, all its ranks "
            "must take part. Call barrier on it first, or give init_process_group a device_id."
        )
    if any(wait.waiter.launch.kind != Kind.MAKE_GROUP for wait in waits):
        lines.append(
            "In this group each pair of ranks has a communicator of its own for messages outside "
            "a batch, so those never meet batched ones. Use batch_isend_irecv on both sides, or "
            "on neither."
        )
    return _error([*lines, _opt_out(hazard)], waits)


def opposite_orders(cycle: Sequence[Wait], hazard: str) -> str:
    ranks = name_ranks({wait.rank for wait in cycle})
    return "\n".join(
        [
            f"{ranks} issue collectives of different groups in opposite orders:",
            _table(cycle, ("issues first", "at", "and later", "at")),
            "No hang is proved, but on NCCL this can deadlock, since CUDA need not run the two at "
            f"the same time. {_COMMON_ORDER} {_opt_out(hazard)}",
        ]
    )


def _is_certain(cycle: Sequence[Wait]) -> bool:
    return all(wait.is_certain for wait in cycle)


def _steps(cycle: Sequence[Wait]) -> list[tuple[Wait, Wait]]:
    """Each wait, after the one whose other side it holds back."""
    return [(cycle[index - 1], wait) for index, wait in enumerate(cycle)]


def _cause(blocker: Pending, held: Pending | None) -> str:
    if blocker.launch.kind in MAKING:
        return _LAZY
    return _ONE_COMMUNICATOR if held is None or held.queue is blocker.queue else _WAITS


def _table(
    cycle: Sequence[Wait], heading: reports.Row = ("blocks in", "at", "which holds back", "at")
) -> str:
    # Two groups may have the same ranks, so where there are several, each gets a letter.
    names = dict.fromkeys(_group_of(wait.waiter) for wait in cycle)
    letters = dict(zip(names, itertools.cycle(string.ascii_uppercase))) if len(names) > 1 else {}

    def row(call: Call | None, pending: Pending | None) -> reports.Row:
        if call is None or pending is None:
            return "(its later calls)", ""
        text, place = reports.row(call)
        if letter := letters.get(_group_of(pending)):
            text += f" on group {letter} ({spans(call.ranks)})"
        return text + (", batched" if pending.launch.kind == Kind.BATCH else ""), place

    sections = (
        {wait.rank: (*row(wait.call, wait.waiter), *row(held.other_call, held.other))}
        for held, wait in _steps(cycle)
    )
    return reports.table(heading, *sections)


def _group_of(pending: Pending) -> int:
    return pending.launch.communicator[0]


def _opt_out(hazard: str) -> str:
    return f"To allow it, pass allow_hazards=[{hazard!r}]."


def _error(lines: Sequence[str], waits: Sequence[Wait]) -> Deadlock:
    calls = {wait.rank: wait.call for wait in reversed(waits)}
    return reports.at_first_line(Deadlock("\n".join(lines)), calls)
