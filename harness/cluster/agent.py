"""What runs on every machine but the first: it starts ranks there for the driver."""

import contextlib
import socket
import sys

from harness.cluster import channel
from harness.driver.hosts import LINES, LocalHost
from harness.driver.launcher import Launcher, Needs
from harness.errors import NodeLost
from harness.wire import messages

_launchers: dict[str, Launcher] = {}


def serve(connection: socket.socket, key: bytes) -> int:
    """Run each request, which is one of the two below or a method of ``LocalHost``.

    Returns the run's exit status.
    """
    host = LocalHost()
    try:
        while True:
            number, function, args = messages.receive(connection)
            answer = None if function in (start_rank, stop) else function(host, *args)
            connection.sendall(messages.encode((number, answer)))
            if function is stop:
                return int(stop(*args))
            if function is start_rank:  # only now, since the driver accepts once it has the answer
                with contextlib.suppress(ConnectionError, channel.NotAuthentic):  # it gave up
                    start_rank(key, *args)
    except (EOFError, OSError):
        raise NodeLost("node 0, which runs pytest and has the report, was lost.") from None
    finally:
        connection.close()
        while _launchers:
            _launchers.popitem()[1].close()


def stop(exit_status: int) -> int:
    return exit_status


def start_rank(
    key: bytes,
    place: tuple[str, int],
    rank: int,
    start: str,
    preload: tuple[str, ...],
    variables: dict[str, str],
    needs: Needs,
    path: list[str],
) -> None:
    sys.path[:] = path
    settings = start, preload, variables
    launcher = _launchers.setdefault(repr(settings), Launcher(*settings))
    with contextlib.ExitStack() as stack:
        lines = [stack.enter_context(channel.connect(place, key)) for _ in LINES]
        launcher.launch(rank, [line.fileno() for line in lines], needs)
