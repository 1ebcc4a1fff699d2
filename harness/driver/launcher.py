"""The driver's end of the fork server."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import IO

from harness._util import scratch
from harness.driver import deaths
from harness.errors import HarnessError
from harness.wire import messages
from harness.wire.bootstrap import Request, python_command

START_METHODS = ("fork", "spawn")

# As under torchrun. Thread pools would also make the server unsafe to fork.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# So that a preloaded module which asks torch.cuda.is_available() does not start CUDA before a fork.
_NO_CUDA_YET = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
# So that a set has the same order when a failure is replayed.
_ONE_HASH_SEED = {"PYTHONHASHSEED": "0"}
_EXIT_SECONDS = 10


def rank_defaults() -> dict[str, str]:
    return {name: value for name, value in _ONE_THREAD.items() if name not in os.environ}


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
        self._server: tuple[subprocess.Popen[bytes], socket.socket, IO[bytes]] | None = None
        self._had_ranks = False

    def warm_up(self, helpers: tuple[str, ...]) -> None:
        """Begin the slow imports, without waiting for them."""
        with contextlib.suppress(HarnessError):  # the first test that needs ranks reports it
            self._send(self._request(helpers), [])

    def launch(self, rank: int, descriptors: Sequence[int], helpers: tuple[str, ...]) -> None:
        request = self._request(helpers)
        if self.start == "spawn":
            given = os.environ.get("PYTHONHASHSEED", "")
            hash_seed = ((int(given) if given.isdigit() else 0) + rank + 1) % 2**32
            environment = {**self._environment(), "PYTHONHASHSEED": str(hash_seed)}
            request = request._replace(new_interpreter_environment=environment)
        self._had_ranks = True
        self._send(request, descriptors)

    def last_words(self) -> str:
        """The end of what the server printed, to explain its death."""
        with self._lock:
            if self._server is None:
                return ""
            log = self._server[2].fileno()
            start = max(0, os.fstat(log).st_size - 4000)
            return os.pread(log, 4000, start).decode(errors="replace").strip()

    def close(self) -> None:
        with self._lock:
            if self._server is None:
                return
            process, connection, log = self._server
            self._server = None
            connection.close()
            log.close()
            # A server that never had ranks has nothing to clean up, and may be mid-import.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS if self._had_ranks else 0)
            process.kill()
            process.wait()

    def _environment(self) -> dict[str, str]:
        return {**os.environ, **rank_defaults(), **self.variables}

    def _request(self, helpers: tuple[str, ...]) -> Request:
        preload = ("harness.rank.preload", *helpers, *self.preload) if self.start == "fork" else ()
        return Request([os.path.abspath(entry) for entry in map(str, sys.path)], preload)

    def _send(self, request: Request, descriptors: Sequence[int]) -> None:
        with self._lock:
            if self._server is not None and _is_ending(self._server[0]):
                self.close()
            if self._server is None:
                self._server = _start_server(self._environment())
            # If the server has just died, the rank's lifeline closes and that reports it.
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self._server[1], [b"!"], descriptors)
                self._server[1].sendall(messages.encode(request))


def _is_ending(process: subprocess.Popen[bytes]) -> bool:
    """A killed server's sockets close, and so its ranks are reported, before it can be reaped."""
    return process.poll() is not None or deaths.is_dying(process.pid)


def _start_server(
    environment: dict[str, str],
) -> tuple[subprocess.Popen[bytes], socket.socket, IO[bytes]]:
    scratch.require_temporary_folder()
    _allow_many_descriptors()
    ours, theirs = socket.socketpair()
    log = tempfile.TemporaryFile()  # noqa: SIM115  (it has no name, so nothing can be left behind)
    with theirs:
        process = subprocess.Popen(
            python_command("harness.rank.server", theirs.fileno()),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            env={**_ONE_HASH_SEED, **environment, **_NO_CUDA_YET},
            start_new_session=True,  # Ctrl-C is for the driver, which then stops its ranks in order
        )
    return process, ours, log


def _allow_many_descriptors() -> None:
    """Each rank takes five in the driver, and one in every peer for every group."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8192 if hard == resource.RLIM_INFINITY else min(8192, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
