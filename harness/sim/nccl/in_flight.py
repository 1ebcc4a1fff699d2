"""Making gloo's transfers end when NCCL's are known to have, though nothing has waited for them.

NCCL ends a communicator's calls in order, where gloo runs two at a time. And a device that has been
synchronized has ended all its calls, as has a group that is being destroyed.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable

from torch import Tensor

from harness._compat.autograd import unobserved
from harness.collectives.buffers import Index, Use, uses_of
from harness.sim.machine import machine
from harness.sim.nccl.transfers import Transfer

_Line = collections.deque[tuple[int, Transfer]]  # in the order of issue, each with its number


class InFlight:
    """The transfers of one group that may not have ended."""

    def __init__(self) -> None:
        self._collectives = _Line()
        # By communicator: the group's is under None, and a pair's under the peer.
        self._lines: dict[int | None, _Line] = collections.defaultdict(_Line)
        self._overdue: list[Transfer] = []
        self._index = Index[Transfer]()
        self._count = 0
        self._lock = threading.RLock()
        _groups.add(self)

    def conflicts(self, uses: list[Use]) -> list[Transfer]:
        with self._lock:
            return self._index.conflicts(uses)

    def add(
        self, transfer: Transfer, pair: int | None, has_collectives: bool
    ) -> Callable[[], None] | None:
        """Track a call. Return what ends the earlier ones, once this one has been waited for."""
        with self._lock:
            self._count += 1
            self._index.add(transfer)
            line = self._lines[pair]
            blocks = has_collectives and self._oldest(self._collectives) is not None
            has_earlier = blocks or self._oldest(line) is not None
            line.append((number := self._count, transfer))
            if transfer.ends_by_itself:
                self._collectives.append((number, transfer))
        return functools.partial(self._note_wait, number, line, blocks) if has_earlier else None

    def end_all(self, device_index: int | None = None) -> None:
        """End the calls on one device, whose errors come out here, or else all of them."""
        for transfer in self._all():
            if device_index not in (None, transfer.device_index) or transfer.has_ended():
                continue
            is_quiet = device_index is None or transfer.ends_by_itself
            with unobserved(), contextlib.suppress(*[RuntimeError] * is_quiet):
                try:
                    transfer.wait()
                finally:
                    transfer.forget()

    def abandon(self) -> None:
        for transfer in self._all():
            transfer.forget()

    def using(self, on_host: Tensor, is_write: bool) -> None:
        """As an observer: end an overdue call before its memory is used."""
        with self._lock:
            self._overdue = [each for each in self._overdue if not each.has_ended()]
            if not self._overdue:
                machine.observers.remove(self)
        for transfer in self.conflicts(uses_of([on_host], [on_host] * is_write)):
            if transfer in self._overdue:
                transfer.end()

    def _note_wait(self, number: int, line: _Line, blocks: bool) -> None:
        """Collectives are ended at once. Others become overdue, and end when their memory is used.

        To wait for a message here would hang a program that a test lets break NCCL's order.
        """
        while blocks and (oldest := self._oldest(self._collectives)) and oldest[0] < number:
            oldest[1].end()
        with self._lock:
            while (oldest := self._oldest(line)) and oldest[0] < number:
                self._overdue.append(line.popleft()[1])
                machine.observers.add(self)

    def _all(self) -> list[Transfer]:
        with self._lock:
            return [*self._overdue, *(each for line in self._lines.values() for _, each in line)]

    def _oldest(self, line: _Line) -> tuple[int, Transfer] | None:
        """The first that has not ended. Those before it are dropped."""
        with self._lock:
            while line and line[0][1].has_ended():
                line.popleft()[1].forget()
            return line[0] if line else None


_groups = weakref.WeakSet[InFlight]()


def end_on(device_index: int) -> None:
    for group in list(_groups):
        group.end_all(device_index)
