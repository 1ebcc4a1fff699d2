"""Calling a user's collective by the names of its parameters."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

from torch.distributed import ProcessGroup

from harness.samples.collective_call import CollectiveCall

_ROOTS = ("src", "dst", "group_src", "group_dst")


class Abilities(NamedTuple):
    """For each part of a call, whether a function has a parameter for it."""

    group: bool
    op: bool
    root: bool
    splits: bool
    async_op: bool


def abilities(function: Callable[..., object] | None) -> Abilities:
    """The parts of a call that ``function`` can be told."""
    names = ["call", "group"] if function is None else _parameters(function)
    sees_all = "call" in names
    return Abilities(
        "group" in names,
        sees_all or "op" in names,
        sees_all or any(name in names for name in _ROOTS),
        sees_all or "input_split_sizes" in names,
        sees_all or "async_op" in names,
    )


def arguments(
    function: Callable[..., object], call: CollectiveCall, member: int, group: ProcessGroup
) -> dict[str, object]:
    """The keyword arguments of ``function`` on that group rank."""
    offered = {"call": call, "group": group, "async_op": call.async_op}
    names = _parameters(function)
    if call.form.reduces:
        offered["op"] = call.reduce_op
    ends = {call.form.root: call.root} if call.form.root else {}
    if call.form.routes == "one":
        ends = dict(zip(("src", "dst"), call.routes[0], strict=True))
    for end, position in ends.items():  # torch takes either one, and refuses both
        offered |= {end: call.ranks[position]} if end in names else {f"group_{end}": position}
    if call.name == "all_to_all_single":
        offered["input_split_sizes"], offered["output_split_sizes"] = call.split_sizes(member)
    return {name: value for name, value in offered.items() if name in names}


def check_accepts(function: Callable[..., object], call: CollectiveCall, world_size: int) -> None:
    needs = Abilities(
        len(call.ranks) < world_size,
        call.op != "sum",
        bool(call.root and call.form.root),
        call.splits is not None and call.name == "all_to_all_single",
        call.async_op,
    )
    labels = ("group", "op", call.form.root, "input_split_sizes", "async_op")
    for label, is_needed, is_taken in zip(labels, needs, abilities(function), strict=True):
        if is_needed and not is_taken:
            name = getattr(function, "__name__", "the function")
            raise TypeError(
                f"{name} has no parameter {label!r}, which {call!r} needs. Add it, or draw the "
                "calls with collective_calls(..., accepted_by=that function)."
            )


def _parameters(function: Callable[..., object]) -> list[str]:
    """Those after the input, less the ones that a ``partial`` has settled."""
    if not callable(function):
        raise TypeError(f"expected a function that takes a rank's input, not {function!r}.")
    settled = function.keywords if isinstance(function, functools.partial) else {}
    return [
        name for name in list(inspect.signature(function).parameters)[1:] if name not in settled
    ]
