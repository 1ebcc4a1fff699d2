"""Calls that gloo has yet to finish."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.futures import Future

from harness._compat.autograd import unobserved
from harness.collectives.buffers import Use, uses_of


class Pending:
    """A collective, a message or a batch that has been issued and may not have ended."""

    def __init__(
        self, device_index: int, uses: list[Use], watch: Callable[[], Future[Any]]
    ) -> None:
        """``watch`` gives its future. A message makes one only when asked, since that is costly."""
        self.device_index = device_index
        self.uses = uses
        self.future: Future[Any] | None = None  # a collective's
        self._watch: Callable[[], Future[Any]] | None = watch

    def has_ended(self) -> bool:
        future = self.future
        return self._watch is None or (future is not None and future.done())

    def end(self) -> None:
        """Block until it has ended. An error is left for the call's own wait to raise."""
        if (watch := self._watch) is not None:
            with unobserved(), contextlib.suppress(Exception):
                watch().wait()

    def forget(self) -> None:
        """Let go of its work and its tensors."""
        self.future = self._watch = None

    def conflicts_with(self, uses: list[Use]) -> bool:
        return any(
            (is_write or we_write) and start < our_end and our_start < end
            for (start, end), is_write in uses
            for (our_start, our_end), we_write in self.uses
        )


overdue: list[Pending] = []
"""Calls that NCCL has ended, because a later one was waited for, but that gloo may not have.

They are ended when their memory is next used. To wait at once would hang a program that breaks
NCCL's order, which a test may allow.
"""


def end_overdue(host: Tensor, is_write: bool) -> None:
    """Call it before ``host`` is used."""
    overdue[:] = [call for call in overdue if not call.has_ended()]
    uses = uses_of([host], [host] * is_write)
    for call in tuple(overdue):
        if call.conflicts_with(uses):
            call.end()
