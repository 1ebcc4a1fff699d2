"""Starting ranks through a fork server."""

import contextlib
import importlib.machinery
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
_LIGHT = ("harness.rank.main", "numpy.random")
# Set by pytest or by importing Dynamo, and of no account to the fork server's imports.
_IMMATERIAL = ("PYTEST_CURRENT_TEST", "TORCHINDUCTOR_CACHE_DIR")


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
        self._warmed_with: tuple[str, ...] = ()  # which a server's successor imports too
        self._is_light: bool | None = None  # whether ranks are forked without Dynamo and FSDP

    def expect(self, is_light: bool) -> None:
        """Say whether ranks can do without the slow imports.

        One "no" decides it, and so does silence.
        """
        self._is_light = is_light and self._is_light is not False

    def warm_up(self, needs: Needs) -> None:
        """Begin the slow imports, without waiting for them."""
        with self._lock, contextlib.suppress(HarnessError):  # the first test with ranks reports it
            self._warmed_with = (*dict.fromkeys((*self._warmed_with, *needs.helpers)),)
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
        base = _LIGHT if self._is_light else ("harness.rank.preload",)
        preload = (*base, *self._warmed_with, *needs.helpers, *self.preload)
        path = [os.path.abspath(entry) for entry in map(str, sys.path)]
        return Request(path, preload if self.start == "fork" else ())

    def _running_server(self) -> ForkServer:
        if self._server is not None and self._server.is_ending():
            self.close()
        if self._server is None:
            self._server = self._take_spare() or ForkServer(self._environment())
        return self._server

    def start_spare(self, needs: Needs) -> None:
        """Start a fork server for whichever launcher first needs one just like it."""
        self.expect(is_light=True)
        self.warm_up(needs)
        _spares.append((self._circumstances(), self))

    def _take_spare(self) -> ForkServer | None:
        if not _spares or _spares[-1][1].variables != self.variables:
            return None
        circumstances, spare = _spares.pop()
        if circumstances != self._circumstances():  # a conftest or a test module has changed them
            spare.close()
        server, spare._server = spare._server, None
        return server

    def _circumstances(self) -> object:
        """What decides how torch is imported."""
        variables = {k: v for k, v in self._environment().items() if k not in _IMMATERIAL}
        found = importlib.machinery.PathFinder.find_spec("torch")
        return variables, found and found.origin

    def close_spare(self) -> None:
        _spares[:] = [each for each in _spares if each[1] is not self]
        self.close()


_spares: list[tuple[object, Launcher]] = []
os.register_at_fork(after_in_child=_spares.clear)
