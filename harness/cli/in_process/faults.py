"""Keeping the harness-sim process told of the faults that are raised here."""

import os
from typing import cast

import torch

from harness._util import callers
from harness.cli.messages import Fault, Faults, Unchecked
from harness.collectives.in_rank.deferred_warnings import DeferredWarnings, Line
from harness.errors import CollectiveHazard, StreamRace
from harness.wire.link import Link

_MOST_TOLD = 20


def current_test() -> str | None:
    """Return the running test's id, if any.

    pytest names it in a variable, which the processes that a test starts inherit.
    """
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0] or None


class ForwardedWarnings(DeferredWarnings):
    """Sends faults and warnings to harness-sim at once, since this process may end in any way.

    A fault counts from when it is raised, unless ``pytest.raises`` or ``assertRaises`` takes it.
    """

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self.seat: tuple[int | None, int | None] = None, None  # the job's number, the rank
        self._faults: dict[str, Fault] = {}  # by the error's text
        self._told: tuple[Fault, ...] = ()

    def add(self, text: str, line: Line) -> None:
        if text not in self._warnings:
            super().add(text, line)
            self._link.tell(Unchecked(f"{callers.describe(line)}: {text}"))

    def follow(self, hazard: CollectiveHazard, line: Line) -> CollectiveHazard:
        job, rank = self.seat
        text = f"{type(hazard).__name__}: {hazard}"
        is_note = not isinstance(hazard, CollectiveHazard | StreamRace)
        self._faults[str(hazard)] = Fault(text, job, rank, current_test(), is_note)
        super().follow(hazard, line)
        self._tell()
        return hazard

    def faulted(self, error: BaseException) -> None:
        """As an observer of the machine: follow a race, or an op on two devices."""
        if isinstance(error, torch.OutOfMemoryError):  # which the table counts
            return
        is_repeat = (str(error), None) in self._hazards  # as with a fallback at every step
        if isinstance(error, StreamRace) or not is_repeat:
            self.follow(cast(CollectiveHazard, error), None)

    def forget(self) -> None:
        """Drop the faults in a forked child. Its parent answers for what it has raised."""
        self._hazards.clear()
        self._told, self.seat = (), (None, None)

    def _account_for(self, error: BaseException | None) -> None:
        super()._account_for(error)
        self._tell()

    def _tell(self) -> None:
        # Notes come last, so that a program with many fallbacks cannot crowd out a fault.
        raised = [self._faults[text] for text in dict.fromkeys(text for text, _ in self._hazards)]
        faults = tuple(sorted(raised, key=lambda fault: fault.is_note)[:_MOST_TOLD])
        if faults != self._told:
            self._told = faults
            self._link.tell(Faults(faults))
