"""Checking the strategies' arguments."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from harness import devices

Value = TypeVar("Value")


def check_count(name: str, value: object, lowest: int) -> None:
    if type(value) is not int or value < lowest:
        raise InvalidArgument(f"{name}={value!r} must be an int from {lowest} up.")


def check_bounds(name: str, low: int, high: int, lowest: int = 0) -> None:
    if not (type(low) is int and type(high) is int and lowest <= low <= high):
        raise InvalidArgument(
            f"min_{name}={low!r} and max_{name}={high!r} must be ints with "
            f"{lowest} <= min_{name} <= max_{name}."
        )


def device_type(device: object) -> str:
    """The type that stands for a device, or a kind of device, in any process."""
    name = str(device).partition(":")[0].lower()
    try:
        return devices.named(name).device_type
    except KeyError:
        return name


def as_strategy(
    name: str,
    value: Value | st.SearchStrategy[Value],
    is_valid: Callable[[object], bool],
    wanted: str,
) -> st.SearchStrategy[Value]:
    if isinstance(value, st.SearchStrategy):
        return value
    if not is_valid(value):
        raise InvalidArgument(f"{name}={value!r} must be {wanted}, or a strategy.")
    return st.just(value)


def as_choices(
    name: str, value: Any, is_valid: Callable[[object], bool], wanted: str
) -> tuple[Any, ...]:
    """One value or several, as a tuple."""
    is_many = isinstance(value, Iterable) and not isinstance(value, str)
    choices = tuple(value) if is_many else (value,)
    if not choices or not all(map(is_valid, choices)):
        raise InvalidArgument(f"{name}={value!r} must be one or more of: {wanted}.")
    return choices
