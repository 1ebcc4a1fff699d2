"""The two sorts of message that a rank may send at any time, and the framing of all messages."""

import dataclasses
import pickle
import socket
import struct
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

_LENGTH = struct.Struct("!Q")
Reply = TypeVar("Reply")


class Notice:
    """From a rank, which goes on at once."""


class Question(Generic[Reply]):
    """From a rank, which waits for an ``Answer`` with a value of that type."""


class Answer(NamedTuple):
    value: object = None
    error: BaseException | None = None  # raised in the rank


@dataclasses.dataclass(frozen=True)
class Pause(Notice):
    """Stop or restart the timeout's clock."""

    is_paused: bool


class ImportedLate(Notice):
    """The rank has had to import one of torch's slow modules itself."""


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def receive(connection: socket.socket) -> Any:
    """Block for one message. Raises EOFError once the other side has gone."""
    (length,) = _LENGTH.unpack(_receive_exactly(connection, _LENGTH.size))
    return pickle.loads(_receive_exactly(connection, length))


def take_messages(buffer: bytearray) -> Iterator[object]:
    """Remove and decode the whole messages at the front of ``buffer``."""
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            return
        body = buffer[_LENGTH.size : end]
        del buffer[:end]
        yield pickle.loads(body)


def _receive_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    missing = memoryview(data)
    while missing:
        try:
            received = connection.recv_into(missing)
        except ConnectionError:
            received = 0
        if not received:
            raise EOFError
        missing = missing[received:]
    return data
