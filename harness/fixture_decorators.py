"""Decorators that choose where a fixture runs."""

from typing import Literal, TypeVar

Fixture = TypeVar("Fixture")
Process = Literal["ranks", "driver"]
_ATTRIBUTE = "_harness_process"


def on_ranks(fixture: Fixture) -> Fixture:
    """Run this fixture inside each rank. It goes above or below ``@pytest.fixture``."""
    return _choose(fixture, "ranks")


def on_driver(fixture: Fixture) -> Fixture:
    """Run this fixture once, in the pytest process, and send its value to the ranks."""
    return _choose(fixture, "driver")


def chosen_process(function: object) -> Process | None:
    return getattr(function, _ATTRIBUTE, None)


def _choose(fixture: Fixture, process: Process) -> Fixture:
    if chosen_process(fixture) not in (None, process):
        raise ValueError("a fixture cannot be both @harness.on_ranks and @harness.on_driver.")
    layer: object = fixture
    while layer is not None:  # pytest keeps the function under its own wrapper
        setattr(layer, _ATTRIBUTE, process)
        layer = getattr(layer, "__wrapped__", None)
    return fixture
