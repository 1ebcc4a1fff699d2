"""Pausing pytest-timeout while a test waits for GPUs, which is no fault of the test's."""

import contextlib
from collections.abc import Generator, Iterator

import pytest


class TimeoutPauser:
    """A pytest plugin that can stop the running test's timer."""

    def __init__(self) -> None:
        self._running: tuple[pytest.Item, object] | None = None

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(
        self, item: pytest.Item, settings: object
    ) -> Generator[None, object, object]:
        self._running = item, settings
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, object, object]:
        self._running = None
        return (yield)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Stop the timer for the block. It starts afresh afterwards."""
        if self._running is None:
            yield
            return
        item, settings = self._running
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        try:
            yield
        finally:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)
