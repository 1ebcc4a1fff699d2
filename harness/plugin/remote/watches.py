"""Telling the driver which of the values that it sent a rank has changed, or lost a part of."""

from collections.abc import Callable
from typing import Any

from harness.plugin.common import plans
from harness.plugin.common.contents import Snapshot


class Watches:
    """The values that one test watches for changes, in one rank."""

    def __init__(self, instance: object) -> None:
        self._instance = instance
        self._checks: dict[int, Callable[[], bool]] = {}

    def add(self, delivery: plans.Delivery, values: list[Any]) -> None:
        """Watch a delivery's values. Call it before any of the user's code has seen them."""
        for watch in delivery.watches:
            target = self._instance if watch.target is None else values[watch.target.position]
            if not isinstance(target, plans.Unsent):
                self._checks[watch.key] = _change_check(target, watch)
        for loss in values[-1]:
            self._checks[loss.key] = _loss_check(loss)

    def take_keys(self) -> list[int]:
        checks, self._checks = self._checks, {}
        return [key for key, check in checks.items() if check()]


def _change_check(target: object, watch: plans.Watch) -> Callable[[], bool]:
    def read() -> object:
        return target if watch.name is None else vars(target).get(watch.name)

    before = read()
    snapshot = Snapshot(before, by_elements=True, spares_models=watch.spares_models)
    return lambda: read() is not before or snapshot.has_changed()


def _loss_check(loss: plans.Loss) -> Callable[[], bool]:
    if loss.if_gradient:
        return lambda: loss.value.grad is not None
    is_lost = loss.if_missing is None or getattr(loss.value, loss.if_missing, None) is None
    return lambda: is_lost
