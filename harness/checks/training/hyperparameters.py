"""Comparing the numbers that steer an optimizer, such as each group's learning rate."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.checks.training.optimizers import Settings

AFTERWARDS = "after the step"
# By moment, such as AFTERWARDS, and then by the parameter's name. A parameter whose shards are in
# several groups has the settings of each.
Hyperparameters = dict[str, dict[str, list[Settings]]]


def moment_of(update: int) -> str:
    return f"in update {update + 1} of the step" if update else "in the update"


class Finding(NamedTuple):
    """One value of one rank's, and what is wrong with it, if anything."""

    name: str
    problem: str


def compare(
    actual: Sequence[Hyperparameters], expected: Hyperparameters, aliases: Mapping[str, str]
) -> Iterator[Finding]:
    """Compare the hyperparameters that both sides have.

    ``reference_optimizer`` may be of another class, or unfused.
    """
    for moment, wanted in expected.items():
        for rank, own in enumerate(actual):
            for name, groups in own.get(moment, {}).items():
                name = aliases.get(name, name)
                for settings in groups if name in wanted else ():
                    where = f"on rank {rank} {moment}"
                    for key, problem in differences(settings, wanted[name][0], where):
                        yield Finding(f"{name} ({key})", problem)


def differences(actual: Settings, expected: Settings, where: str) -> Iterator[Finding]:
    for key, wanted in expected.items():
        # A flag such as foreach picks a kernel, and one that changes the result shows there.
        if key in actual and not isinstance(wanted, bool):
            is_same = _is_close(actual[key], wanted)
            yield Finding(key, "" if is_same else f"it is {actual[key]} {where}, expected {wanted}")


def _is_close(actual: object, expected: object) -> bool:
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_is_close, actual, expected))
    if isinstance(actual, int | float) and isinstance(expected, int | float):
        return math.isclose(actual, expected, rel_tol=1e-6)  # one may be held in float32
    return actual == expected
