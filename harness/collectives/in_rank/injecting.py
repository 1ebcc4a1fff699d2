"""Killing, stalling or slowing this rank at one of its calls, as the ``faults`` option asks."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable

from harness._util.fault_plans import KILL, SLOW, PlannedFault
from harness.collectives.in_rank.tracker import Tracker
from harness.errors import HarnessError


class Injector:
    """Counts a rank's calls in one epoch."""

    def __init__(self, tracker: Tracker, finish_earlier_calls: Callable[[], object]) -> None:
        self._tracker, self._finish_earlier_calls = tracker, finish_earlier_calls
        self.begin_epoch()

    def begin_epoch(self) -> None:
        options = self._tracker.options
        faults = options.faults if options else ()
        self.due = [each for each in faults if each.rank == self._tracker.rank]
        self._calls, self._delay = 0, 0.0

    def before_call(self) -> None:
        self._calls += 1
        for fault in self.due:
            if fault.call == self._calls and self._tracker.claim(fault):
                self._inject(fault)
        if self._delay:
            _sleep(self._delay)

    def require_all_injected(self) -> None:
        """Fail a test whose fault never came, since it has not tested what it says."""
        for fault in self.due:
            if fault.call > self._calls:
                raise HarnessError(fault.never_came())

    def _inject(self, fault: PlannedFault) -> None:
        if fault.action == SLOW:
            self._delay += fault.seconds
        elif fault.action != KILL:
            _sleep(None if fault.ends_rank else fault.seconds)
        else:
            with contextlib.suppress(
                Exception
            ):  # so that the survivors stop at the same call each time
                self._finish_earlier_calls()
                sys.stdout.flush()
            os.kill(os.getpid(), signal.SIGKILL)


def _sleep(seconds: float | None) -> None:
    """Sleep outside the harness's frames, in which a rank passes for one that waits for a peer."""
    threading.Event().wait(seconds)
