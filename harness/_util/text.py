"""Wording shared by the reports."""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

Value = TypeVar("Value", bound=Hashable)


class ShownAsCode:
    """Gives a dataclass a repr without its default fields, also in Hypothesis's reports."""

    def __repr__(self: Any) -> str:
        changed = (
            f"{field.name}={value!r}" if field.name != "name" else repr(value)
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


def spans(numbers: Iterable[int]) -> str:
    """``[0, 1, 2, 5]`` reads ``0-2, 5``."""
    pieces = []
    for _, pairs in itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0]):
        run = [number for _, number in pairs]
        pieces.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return ", ".join(pieces)


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 1`` or ``ranks 0-3``."""
    ranks = list(ranks)
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {spans(ranks)}"


def ranks_by_value(values: Mapping[int, Value]) -> dict[Value, list[int]]:
    """Merge the ranks that have the same thing to say, lowest rank first."""
    merged: dict[Value, list[int]] = {}
    for rank in sorted(values):
        merged.setdefault(values[rank], []).append(rank)
    return merged


def each_side(values: Mapping[int, str]) -> str:
    """One indented line for each distinct value, with the ranks that hold it."""
    return "\n".join(
        f"  {name_ranks(ranks)}: {value}" for value, ranks in ranks_by_value(values).items()
    )


def words(text: str) -> tuple[str, ...]:
    """A list as people type it: with commas, spaces or both, and perhaps in quotes."""
    return tuple(re.findall(r"""[^\s,;'"]+""", text))


def indent(text: str) -> str:
    return textwrap.indent(text, "  ")


def shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} ... [{len(text) - 2 * half} characters cut] ... {text[-half:]}"
