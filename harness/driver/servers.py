"""The driver's ends of the processes that fork ranks: the fork server and its templates."""

import contextlib
import os
import resource
import socket
import subprocess
import tempfile
from collections.abc import Sequence

from harness._util import scratch
from harness.driver import deaths
from harness.wire import messages
from harness.wire.bootstrap import Request, python_command

# So that a preloaded module which asks torch.cuda.is_available() does not start CUDA before a fork.
_NO_CUDA_YET = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
# So that a set has the same order when a failure is replayed.
_ONE_HASH_SEED = {"PYTHONHASHSEED": "0"}
_EXIT_SECONDS = 10
_MOST_TEMPLATES = 8  # each holds some 60 MB of its own


class ForkServer:
    """A running fork server. A launcher owns it."""

    def __init__(self, environment: dict[str, str]) -> None:
        scratch.require_temporary_folder()
        _allow_many_descriptors()
        self._connection, theirs = socket.socketpair()
        # It has no name, so nothing can be left behind.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._has_forked = False
        self._preloaded: set[str] = set()
        self._templates: dict[object, _Template] = {}  # least recently used first
        with theirs:
            self._process = subprocess.Popen(
                python_command("harness.rank.server", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**_ONE_HASH_SEED, **environment, **_NO_CUDA_YET},
                start_new_session=True,  # Ctrl-C is for the driver, which stops its ranks in order
            )

    def send(self, request: Request, descriptors: Sequence[int]) -> None:
        self._has_forked |= bool(descriptors)
        self._preloaded.update(request.preload)
        _send(self._connection, request, descriptors)

    def send_to_template(self, request: Request, descriptors: Sequence[int]) -> None:
        """Send a request to the template that it names, which is started if need be."""
        # A template is good for one set of imports, so that they always precede the device's.
        key = request.template, len(self._preloaded.union(request.preload))
        template = self._templates.pop(key, None)
        if template is not None and template.is_ending():
            template.close()
            template = None
        self._templates[key] = template = template or _Template(self, request)
        _send(template.connection, request._replace(template=None), descriptors)
        if len(self._templates) > _MOST_TEMPLATES:
            self._templates.pop(next(iter(self._templates))).close()

    def is_ending(self) -> bool:
        return _is_ending(self._process)

    def last_words(self) -> str:
        start = max(0, os.fstat(self._log.fileno()).st_size - 4000)
        return os.pread(self._log.fileno(), 4000, start).decode(errors="replace").strip()

    def close(self) -> None:
        while self._templates:
            self._templates.popitem()[1].close()
        self._connection.close()
        self._log.close()
        # A server that never forked has nothing to clean up, and may be mid-import.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS if self._has_forked else 0)
        self._process.kill()
        self._process.wait()


class _Template:
    """A copy of the fork server with a kind of device prepared. It ends after its last rank."""

    def __init__(self, server: ForkServer, request: Request) -> None:
        self.connection, theirs = socket.socketpair()
        self._pid: int | None = None
        with theirs:
            server.send(request, [theirs.fileno()])

    def is_ending(self) -> bool:
        """Whether the template is dying or gone.

        It says its pid once, and until then cannot have had a rank that kills it.
        """
        with contextlib.suppress(BlockingIOError):
            try:
                said = self.connection.recv(64, socket.MSG_DONTWAIT)
            except ConnectionError:
                said = b""
            if not said:
                return True
            self._pid = int(said)
        return self._pid is not None and deaths.is_dying(self._pid)

    def close(self) -> None:
        self.connection.close()


def _send(connection: socket.socket, request: Request, descriptors: Sequence[int]) -> None:
    # If the receiver has just died, the rank's lifeline closes and that reports it.
    with contextlib.suppress(ConnectionError):
        socket.send_fds(connection, [b"!"], descriptors)
        connection.sendall(messages.encode(request))


def _is_ending(process: subprocess.Popen[bytes]) -> bool:
    """Whether the server is dying or gone.

    A killed server's sockets close, and so its ranks are reported, before it can be reaped.
    """
    return process.poll() is not None or deaths.is_dying(process.pid)


def _allow_many_descriptors() -> None:
    """Raise the limit on open files.

    Each rank takes five in the driver, and one in every peer for every group.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8192 if hard == resource.RLIM_INFINITY else min(8192, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
