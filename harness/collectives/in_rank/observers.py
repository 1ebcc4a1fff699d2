"""Those who are told of each collective, send and recv of this process, checked or not."""

from typing import Protocol

from harness.collectives.in_rank.tracker import PreparedCall


class Observer(Protocol):
    """Is told of each call, in the caller's thread."""

    def called(self, prepared: PreparedCall, is_shared: bool) -> None:
        """Note a call, before the checks. A fake group's is not shared with any other process."""

    def returned(self, prepared: PreparedCall, error: Exception | None) -> None:
        """Note that the call was launched, or has raised ``error``.

        Not called if the rank is stopped.
        """


observers: list[Observer] = []
