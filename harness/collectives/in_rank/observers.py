"""Those who are told of each collective, send and recv of this process, checked or not."""

from typing import Protocol

from harness.collectives.in_rank.tracker import Prepared


class Observer(Protocol):
    """It is called in the caller's thread."""

    def called(self, prepared: Prepared, is_shared: bool) -> None:
        """Before the checks. A fake group's call is not shared with any other process."""

    def returned(self, prepared: Prepared, error: Exception | None) -> None:
        """Once it has been launched, or has raised ``error``. Not if the rank is stopped."""


observers: list[Observer] = []
