"""Connections between machines. No byte is unpickled until its sender has proved the shared key."""

import contextlib
import hmac
import os
import secrets
import socket
import tempfile
import time
from pathlib import Path

from harness.errors import HarnessError

KEY_VARIABLE = "HARNESS_KEY"
SILENCE_SECONDS = 30  # after which a machine counts as lost
_HANDSHAKE_SECONDS = 5.0
_SIZE = 32
_SHORTEST_KEY = 16


class NotAuthentic(HarnessError):
    """The other end does not have the key."""


def shared_key() -> bytes:
    """From the environment, or else from a file in the user's home, which is made on first use."""
    if (given := os.environ.get(KEY_VARIABLE)) is not None:
        return _checked(given.encode(), KEY_VARIABLE)
    path = (
        Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "sharding-harness/key"
    )
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                draft.write(secrets.token_hex(_SIZE))
                draft.flush()
                with contextlib.suppress(FileExistsError):  # another node was quicker
                    os.link(draft.name, path)
        if path.stat().st_mode & 0o077:
            raise HarnessError(f"other users can read the key in {path}. Run chmod 600 on it.")
        return _checked(path.read_bytes(), str(path))
    except OSError as error:
        raise HarnessError(
            f"the key cannot be kept in a file ({error}). Set {KEY_VARIABLE}."
        ) from None


def _checked(key: bytes, source: str) -> bytes:
    if len(key := key.strip()) < _SHORTEST_KEY:
        raise HarnessError(
            f"the key in {source} needs at least {_SHORTEST_KEY} characters. "
            "`openssl rand -hex 32` makes a good one."
        )
    return key


def connect(address: tuple[str, int], key: bytes) -> socket.socket:
    connection = socket.create_connection(address, SILENCE_SECONDS)
    try:
        _shake_hands(connection, key, is_server=False)
    except BaseException:
        connection.close()
        raise
    return connection


def accept(listener: socket.socket, key: bytes, seconds: float) -> socket.socket:
    """The next caller that has the key. Others are dropped. Raises TimeoutError."""
    give_up = time.monotonic() + seconds
    while (left := give_up - time.monotonic()) > 0:
        listener.settimeout(left)
        connection, _ = listener.accept()
        try:
            connection.settimeout(_HANDSHAKE_SECONDS)
            _shake_hands(connection, key, is_server=True)
        except (NotAuthentic, OSError):
            connection.close()
        else:
            return connection
    raise TimeoutError


def _shake_hands(connection: socket.socket, key: bytes, *, is_server: bool) -> None:
    """Each side signs both challenges, its role, and both ends' addresses.

    So a proof cannot be replayed, reflected, or passed on by someone in between.
    """
    ours = secrets.token_bytes(_SIZE)
    connection.sendall(ours)
    sides = [
        (connection.getsockname()[:2], ours),
        (connection.getpeername()[:2], _read(connection)),
    ]

    def proof(by_server: bool) -> bytes:
        transcript = repr((by_server, sides if is_server else sides[::-1]))
        return hmac.digest(key, transcript.encode(), "sha256")

    if not is_server:  # first, so that a stranger who calls gets nothing to guess the key from
        connection.sendall(proof(False))
    if not hmac.compare_digest(_read(connection), proof(not is_server)):
        raise NotAuthentic("the other machine has another key")
    if is_server:
        connection.sendall(proof(True))
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probes = {
        "TCP_KEEPIDLE": SILENCE_SECONDS // 2,
        "TCP_KEEPINTVL": SILENCE_SECONDS // 6,
        "TCP_KEEPCNT": 3,
    }
    for name, value in probes.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _read(connection: socket.socket) -> bytes:
    data = b""
    while len(data) < _SIZE:
        if not (more := connection.recv(_SIZE - len(data))):
            raise NotAuthentic("the other machine hung up, as it does when the keys differ")
        data += more
    return data
