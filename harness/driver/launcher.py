"""Starting ranks through a fork server."""

import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

from harness.driver.servers import ForkServer
from harness.errors import HarnessError
from harness.wire.bootstrap import Request

START_METHODS = ("fork", "spawn")

# As under torchrun. Thread pools would also make the server unsafe to fork.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def rank_defaults() -> dict[str, str]:
    return {name: value for name, value in _ONE_THREAD.items() if name not in os.environ}


class Needs(NamedTuple):
    """What a rank should find done when it is forked."""

    helpers: tuple[str, ...]  # modules to import
    template: tuple[str, int] | None = None  # a kind of device to prepare, and how many of them


class Launcher:
    """Starts a fork server on first use, and another if that one dies.

    ``variables`` say which devices its ranks may see. They hold for the server too, since a
    preloaded module may remember what it saw at import.
    """

    def __init__(self, start: str, preload: tuple[str, ...], variables: dict[str, str]) -> None:
        self.start = start
        self.preload = preload
        self.variables = variables
        self._lock = threading.RLock()
        self._server: ForkServer | None = None

    def warm_up(self, needs: Needs) -> None:
        """Begin the slow imports, without waiting for them."""
        with self._lock, contextlib.suppress(HarnessError):  # the first test with ranks reports it
            self._running_server().send(self._request(needs), [])

    def launch(self, rank: int, descriptors: Sequence[int], needs: Needs) -> None:
        request = self._request(needs)
        if self.start == "spawn":
            given = os.environ.get("PYTHONHASHSEED", "")
            hash_seed = ((int(given) if given.isdigit() else 0) + rank + 1) % 2**32
            environment = {**self._environment(), "PYTHONHASHSEED": str(hash_seed)}
            request = request._replace(new_interpreter_environment=environment)
        with self._lock:
            server = self._running_server()
            if self.start == "fork" and needs.template is not None:
                server.send_to_template(request._replace(template=needs.template), descriptors)
            else:
                server.send(request, descriptors)

    def last_words(self) -> str:
        """The end of what the server printed, to explain its death."""
        with self._lock:
            return self._server.last_words() if self._server else ""

    def close(self) -> None:
        with self._lock:
            server, self._server = self._server, None
            if server is not None:
                server.close()

    def _environment(self) -> dict[str, str]:
        return {**os.environ, **rank_defaults(), **self.variables}

    def _request(self, needs: Needs) -> Request:
        preload = ("harness.rank.preload", *needs.helpers, *self.preload)
        path = [os.path.abspath(entry) for entry in map(str, sys.path)]
        return Request(path, preload if self.start == "fork" else ())

    def _running_server(self) -> ForkServer:
        if self._server is not None and self._server.is_ending():
            self.close()
        if self._server is None:
            self._server = ForkServer(self._environment())
        return self._server
