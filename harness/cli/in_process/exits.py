"""Learning that a process is ending, and whether it has failed."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from harness._util.patching import wrap

_LAST = -1000  # multiprocessing runs the finalizers with the lowest priority last


class Exit:
    """Tracks how this process is ending.

    Python tells an exit handler nothing of the status, so this pieces it together.
    """

    def __init__(self) -> None:
        self._handlers: list[Callable[[], None]] = []
        self._status: object = None
        self._is_exiting = False
        self._watched = os.getpid()
        atexit.register(self._run)
        wrap(sys, "exit")(self._note_status)

    def add(self, handler: Callable[[], None]) -> None:
        """Call it at the exit, perhaps more than once."""
        self._handlers.append(handler)

    def watch_this_process(self) -> None:
        """Run the handlers also if this is a child that has dropped its parent's.

        multiprocessing's children skip atexit, and drop the finalizers made before they run.
        """
        if multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, self._run_in_child, exitpriority=_LAST)
        elif self._watched != os.getpid():
            self._watched = os.getpid()
            atexit.register(self._run)

    def is_failing(self) -> bool:
        """Whether an exception is on its way out, or the process exits with an error."""
        error = sys.exc_info()[1]
        if error is not None:
            return bool(error.code) if isinstance(error, SystemExit) else True
        # The main thread has stopped by the time that exit handlers run.
        is_exiting = self._is_exiting or not threading.main_thread().is_alive()
        return is_exiting and (bool(self._status) or hasattr(sys, "last_value"))

    def _note_status(self, original: Any, status: object = None, /) -> None:
        __tracebackhide__ = True
        if threading.current_thread() is threading.main_thread():
            self._status = status
        original(status)

    def _run(self) -> None:
        self._is_exiting = True
        for handler in self._handlers:
            handler()

    def _run_in_child(self) -> None:
        if sum(not thread.daemon for thread in threading.enumerate()) <= 1:  # or they work on
            self._run()
