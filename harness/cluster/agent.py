"""What runs on every machine but the first: it starts ranks there for the driver."""

import contextlib
import socket
import sys
from typing import Any

from harness.cluster import channel
from harness.driver.hosts import LINES, LocalHost
from harness.driver.launcher import Launcher
from harness.errors import NodeLost
from harness.wire import messages


def serve(connection: socket.socket, key: bytes) -> int:
    """Returns the run's exit status."""
    host = LocalHost()
    launchers: dict[Any, Launcher] = {}

    def start_rank(
        place: tuple[str, int],
        rank: int,
        start: str,
        preload: tuple[str, ...],
        sees_gpus: bool,
        helpers: tuple[str, ...],
        path: list[str],
    ) -> None:
        sys.path[:] = path
        kind = start, preload, sees_gpus
        launcher = launchers.setdefault(kind, Launcher(*kind))
        with contextlib.ExitStack() as stack:
            lines = [stack.enter_context(channel.connect(place, key)) for _ in LINES]
            launcher.launch(rank, [line.fileno() for line in lines], helpers)

    try:
        while True:
            number, name, args = messages.receive(connection)
            is_question = name not in ("exit", "start_rank")
            answer = getattr(host, name)(*args) if is_question else None
            connection.sendall(messages.encode((number, answer)))
            if name == "exit":
                return int(args[0])
            if name == "start_rank":
                with contextlib.suppress(ConnectionError, channel.NotAuthentic):  # it gave up
                    start_rank(*args)
    except (EOFError, OSError):
        raise NodeLost("node 0, which runs pytest and has the report, was lost.") from None
    finally:
        connection.close()
        for launcher in launchers.values():
            launcher.close()
