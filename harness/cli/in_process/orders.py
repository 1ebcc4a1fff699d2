"""A rank's own thread, which answers harness-sim while the program is blocked.

The marker's ranks use signals for that, but here every signal belongs to the program.
"""

import _thread
import contextlib
import faulthandler
import os
import signal
import socket
import sys
from collections.abc import Callable

from harness.cli.messages import Dismiss, DumpStacks, PrepareToEnd
from harness.wire import messages

_ENDED_STATUS = 1


def serve(line: socket.socket, before_the_end: Callable[[], None]) -> None:
    """Start the thread. It is unknown to the threading module, and takes no signal."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(_obey, (line, before_the_end))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _obey(line: socket.socket, before_the_end: Callable[[], None]) -> None:
    with line, contextlib.suppress(EOFError, OSError):
        while not isinstance(order := messages.receive(line), Dismiss):
            if isinstance(order, DumpStacks):
                faulthandler.dump_traceback(line.fileno())
            else:
                _say_last_words(order)
                before_the_end()
        return
    os._exit(_ENDED_STATUS)


def _say_last_words(order: PrepareToEnd) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    with contextlib.suppress(OSError):
        stderr = os.fstat(2)
        if (stderr.st_dev, stderr.st_ino) != order.shown_in:  # captured, as by pytest, or a log
            os.write(2, f"{order.report}\n".encode(errors="replace"))
    # What a rank would print once its peers have gone is an effect, and would bury the cause.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
