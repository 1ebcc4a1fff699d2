"""The two sorts of message that a rank may send at any time, and the framing of all messages."""

import collections
import copyreg
import dataclasses
import io
import os
import pickle
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from harness.wire.bulk import Bulk, Span

_LENGTH = struct.Struct("!Q")
_FILE_FOLLOWS = 2**64 - 1  # in place of a length
_files: collections.deque[int] = collections.deque()  # that came ahead of the next message
Pieces = Sequence[bytes | Bulk]
Reply = TypeVar("Reply")


class Notice:
    """A message from a rank, which goes on at once."""


class Question(Generic[Reply]):
    """A message from a rank, which waits for an ``Answer`` with a value of that type."""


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


def encode_with_files(message: object) -> Pieces:
    """Encode a message for a Unix socket.

    Each ``Bulk`` is to be sent as one byte, with its descriptor.
    """
    pieces: list[bytes | Bulk] = []

    def send_ahead(bulk: Bulk) -> tuple[Any, ...]:
        pieces.extend((_LENGTH.pack(_FILE_FOLLOWS), bulk))
        return _take_file, (bulk.spans,)

    pickler = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, Bulk: send_ahead}
    pickler.dump(message)
    return [*pieces, _LENGTH.pack(stream.tell()) + stream.getvalue()]


def _take_file(spans: tuple[Span, ...]) -> Bulk:
    return Bulk(_files.popleft(), spans)


def receive(connection: socket.socket) -> Any:
    """Block for one message. Raises EOFError once the other side has gone."""
    while (
        length := _LENGTH.unpack(_receive_exactly(connection, _LENGTH.size))[0]
    ) == _FILE_FOLLOWS:
        for descriptor in socket.recv_fds(connection, 1, 1)[1]:
            os.set_inheritable(descriptor, False)
            _files.append(descriptor)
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
