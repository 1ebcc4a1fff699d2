"""Decorators that choose where a fixture runs."""

from typing import Literal, TypeVar

Fixture = TypeVar("Fixture")
Site = Literal["ranks", "driver"]
_ATTRIBUTE = "_harness_site"


def on_ranks(fixture: Fixture) -> Fixture:
    """Run this fixture inside each rank. It goes above or below ``@pytest.fixture``."""
    return _choose(fixture, "ranks")


def on_driver(fixture: Fixture) -> Fixture:
    """Run this fixture once, in the pytest process, and send its value to the ranks."""
    return _choose(fixture, "driver")


def chosen_site(function: object) -> Site | None:
    return getattr(function, _ATTRIBUTE, None)


def _choose(fixture: Fixture, site: Site) -> Fixture:
    if chosen_site(fixture) not in (None, site):
        raise ValueError("a fixture cannot be both @harness.on_ranks and @harness.on_driver.")
    layer: object = fixture
    while layer is not None:  # pytest keeps the function under its own wrapper
        setattr(layer, _ATTRIBUTE, site)
        layer = getattr(layer, "__wrapped__", None)
    return fixture
