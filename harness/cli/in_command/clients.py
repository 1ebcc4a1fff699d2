"""A process under the command, as harness-sim sees it."""

import contextlib
import os
import signal
import socket

from harness import protocol
from harness.cli.messages import DumpStacks, Fault
from harness.driver import stacks
from harness.driver.hosts import LocalHost
from harness.wire import messages
from harness.wire.frames import Frame

_CHUNK = 1 << 18


class Client:
    """A process that has joined a job or raised a fault. The watcher keeps it to the end."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.pid = 0
        self.rank: int | None = None  # in its latest job
        self.faults: tuple[Fault, ...] = ()
        self.is_connected = True
        self._inbox = bytearray()

    def read_messages(self) -> list[object]:
        """Read the messages that have come. Call it when the connection is readable."""
        try:
            data = self.connection.recv(_CHUNK)
        except ConnectionError:
            data = b""
        self.is_connected = bool(data)
        self._inbox += data
        return list(messages.take_messages(self._inbox))

    def answer(
        self, error: BaseException | None = None, *descriptors: int, value: object = None
    ) -> None:
        with contextlib.suppress(ConnectionError):  # reading will tell that it has gone
            self.connection.sendall(messages.encode(messages.Answer(value, error)))
            if descriptors:
                socket.send_fds(self.connection, [b"!"], descriptors)


class Member:
    """A client as a rank of one job, with what the driver's probes ask of a rank's process."""

    def __init__(self, client: Client, rank: int, orders: socket.socket) -> None:
        self.client = client
        self.rank = rank
        self.stack_text = bytearray()
        self.is_running = True
        self.is_ready_to_end = False
        self._orders = orders
        orders.setblocking(False)

    def order(self, order: object) -> None:
        with contextlib.suppress(OSError):
            self._orders.sendall(messages.encode(order))

    def close(self) -> None:
        """Close the line for orders, at which a rank that has not been dismissed exits."""
        self.is_running = False
        self._orders.close()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.client.pid, signal.SIGKILL)

    def signal(self, number: int) -> None:
        """Ask for the stacks by an order.

        No signal is sent, since they all belong to the program.
        """
        if number == protocol.STACK_SIGNAL:
            self.order(DumpStacks())

    def read_stacks(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._orders.recv(_CHUNK):
                self.stack_text += data

    def threads(self) -> list[list[Frame]]:
        return stacks.parse(bytes(self.stack_text), 0)[1:]  # the first is ours, which wrote them

    def has_exited(self) -> bool:
        return not self.is_running

    def sent_if_asleep(self) -> int | None:
        return LocalHost().sent_if_asleep(self.client.pid) if self.is_running else 0
