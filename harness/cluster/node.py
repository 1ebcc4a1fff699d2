"""Another machine, as the driver sees it. Each method is a request to the agent there."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from harness.cluster import agent, channel
from harness.driver.hosts import LINES, LocalHost, listen
from harness.driver.launcher import Launcher, Needs
from harness.errors import NodeLost
from harness.wire import messages


class Node:
    """A ``Host`` in the driver, which owns the one connection to that machine's agent."""

    def __init__(self, connection: socket.socket, key: bytes, name: str, interface: str) -> None:
        self.interface = interface
        self._connection, self._key, self._name = connection, key, name
        self._lock = threading.Lock()
        self._asked = 0
        self._loss: str | None = None
        connection.settimeout(channel.SILENCE_SECONDS)

    def start_rank(
        self, launcher: Launcher, rank: int, needs: Needs, shared: Sequence[int]
    ) -> dict[str, int]:
        """Start a rank on that machine.

        The agent connects once for each line, and gives its ends to the rank.
        """
        host = self._connection.getsockname()[0]
        path = [os.path.abspath(entry) for entry in map(str, sys.path)]
        with listen(host) as listener:

            def accept_lines() -> dict[str, int]:
                seconds = channel.SILENCE_SECONDS
                return {n: channel.accept(listener, self._key, seconds).detach() for n in LINES}

            place = host, listener.getsockname()[1]
            request = (
                place,
                rank,
                launcher.start,
                launcher.preload,
                launcher.variables,
                needs,
                path,
            )
            lines: dict[str, int] = self._request(agent.start_rank, *request, then=accept_lines)
        return lines

    def signal(self, pid: int, number: int) -> None:
        with contextlib.suppress(NodeLost):
            self._request(LocalHost.signal, pid, int(number))

    def kill_group(self, pid: int) -> None:
        with contextlib.suppress(NodeLost):
            self._request(LocalHost.kill_group, pid)

    def sent_if_asleep(self, pid: int) -> int | None:
        sent: int | None = self._request(LocalHost.sent_if_asleep, pid)
        return sent

    def dying(self, pids: Sequence[int]) -> list[int]:
        with contextlib.suppress(NodeLost):  # the next task reports that
            return list(self._request(LocalHost.dying, pids))
        return []

    def device_count(self, kind: str) -> int:
        return int(self._request(LocalHost.device_count, kind))

    def check(self) -> None:
        self._request(LocalHost.check)

    def dismiss(self, exit_status: int) -> None:
        with contextlib.suppress(NodeLost), self._connection:
            self._request(agent.stop, exit_status)

    def _request(self, function: Callable[..., object], *args: Any, then: Any = None) -> Any:
        with self._lock:
            if self._loss is None:
                try:
                    self._asked += 1
                    self._connection.sendall(messages.encode((self._asked, function, args)))
                    number, answer = messages.receive(self._connection)
                    while number != self._asked:  # left over from a request that was interrupted
                        number, answer = messages.receive(self._connection)
                    return then() if then else answer
                except TimeoutError:
                    self._loss = f"it has not answered for {channel.SILENCE_SECONDS} s"
                except (EOFError, OSError):
                    self._loss = "its connection has closed"
        raise NodeLost(f"{self._name} was lost: {self._loss}. The run cannot go on without it.")
