"""A process's line to the harness-sim process."""

import contextlib
import os
import socket

from harness.cli.messages import Hello, Join, Mismatch
from harness.collectives.messages import Disagreed
from harness.errors import HarnessError
from harness.wire import messages
from harness.wire.link import Link


class Connection(Link):
    """A link that connects at first use. A forked child gets one of its own."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._open()
        os.register_at_fork(after_in_child=self._forget)

    def _open(self) -> None:
        super().__init__(socket.socket(socket.AF_UNIX).detach())
        self.in_task = True
        self._is_connected = False

    def _forget(self) -> None:
        self._connection.close()  # or the parent's end would go unnoticed
        self._open()

    def send(self, message: object) -> None:
        with self._sending:
            if not self._is_connected:
                self._connection.connect(self._path)
                self._is_connected = True
                super().send(Hello(os.getpid()))
            super().send(message)

    def tell(self, notice: messages.Notice) -> None:
        if isinstance(notice, Disagreed):
            self.ask(Mismatch(notice))
        with contextlib.suppress(OSError):  # this process has outlived the command
            self.send(notice)

    def join(self, request: Join) -> tuple[int, int, int]:
        """Returns the job's number, and the descriptors of its ledger and of a line for orders."""
        try:
            job = self.ask(request)
            _, (ledger, orders), *_ = socket.recv_fds(self._connection, 1, 2)
        except (OSError, EOFError) as error:
            raise HarnessError(
                "the harness-sim command that started this process has ended, and its GPUs with "
                "it. Have the command wait for the processes that it starts."
            ) from error
        os.set_inheritable(orders, False)
        return job, ledger, orders

    def close(self) -> None:
        self._connection.close()
