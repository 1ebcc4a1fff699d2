"""Faults on demand, as a user writes them: ``kill:1@3`` kills rank 1 at its third collective."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from harness._util.text import words

KILL, STALL, SLOW = "kill", "stall", "slow"
FORMS = "kill:RANK@N, stall:RANK@N, stall:RANK@N:SECONDS or slow:RANK@N:SECONDS"
_FORM = re.compile(r"(kill|stall|slow):([0-9]+)@([0-9]+)(?::([0-9]*\.?[0-9]+)s?)?")


class PlannedFault(NamedTuple):
    action: str
    rank: int
    call: int  # counting the rank's collectives and messages from 1
    seconds: float  # of a stall, or before each call of a slow rank

    def __str__(self) -> str:
        length = f":{self.seconds:g}" if self.seconds < math.inf else ""
        return f"{self.action}:{self.rank}@{self.call}{length}"

    @property
    def ends_rank(self) -> bool:
        return self.seconds == math.inf

    def describe(self) -> str:
        if self.action == SLOW:
            return f"rank {self.rank} is {self.seconds:g} s late from its call {self.call} on"
        length = "for ever" if self.ends_rank else f"for {self.seconds:g} s"
        what = "is killed" if self.action == KILL else f"stalls {length}"
        return f"rank {self.rank} {what} at its call {self.call}"

    def never_came(self) -> str:
        return (
            f"the fault {self} never happened, because rank {self.rank} did not get to a call "
            f"{self.call}. Collectives, sends and receives count, from 1. Name an earlier one."
        )


def parse(value: object, size: int) -> tuple[PlannedFault, ...]:
    """Read a list of faults, or a text with commas between them, for a world of that size."""
    if not isinstance(value, Collection):
        raise TypeError(f"faults must be text such as 'kill:1@3', not {value!r}.")
    text = value if isinstance(value, str) else " ".join(map(str, value))
    return tuple(dict.fromkeys(_parse_one(word, size) for word in words(text)))


def _parse_one(text: str, size: int) -> PlannedFault:
    found = _FORM.fullmatch(text)
    if found is None or (found[1], bool(found[4])) in ((KILL, True), (SLOW, False)):
        raise ValueError(f"{text!r} is no fault. Write {FORMS}, as in kill:1@3.")
    fault = PlannedFault(found[1], int(found[2]), int(found[3]), float(found[4] or math.inf))
    if fault.rank >= size:
        raise ValueError(
            f"the fault {text} is for rank {fault.rank}, which does not exist. "
            f"The ranks are 0 to {size - 1}."
        )
    if not fault.call:
        raise ValueError(f"the fault {text} names call 0, but calls count from 1.")
    return fault
