"""The messages on a rank's private socket, and their framing."""

import pickle
import signal
import socket
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from harness.collectives.calls import Call
from harness.devices import Seat
from harness.options import WorldSpec
from harness.wire.failures import Failure
from harness.wire.mirror import Changes, Surroundings
from harness.wire.parcels import Parcel

_LENGTH = struct.Struct("!Q")

# Makes a rank write its stacks. Real-time signals are the ones that users' code leaves alone.
STACK_SIGNAL = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
# Makes a rank hang up while its main thread is blocked.
HANG_UP_SIGNAL = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else signal.SIGURG


class Start(NamedTuple):
    seat: Seat
    spec: WorldSpec
    variables: dict[str, str]  # which the driver's environment never replaces
    defaults: dict[str, str]  # which apply only where the rank has no value
    surroundings: Surroundings
    inherited: dict[str, str] | None  # on another machine: the driver's variables that stay there
    preload: tuple[str, ...]


class Update(NamedTuple):
    """What changed in the driver since a rank last heard."""

    changes: Changes
    filters: list[Parcel] | None
    initializer: Parcel | None


class Task(NamedTuple):
    """To a rank: call ``function(runtime, *args)`` and answer with Done."""

    function: str  # "module:name", so that the driver need not import a rank's code
    args: tuple[Any, ...] = ()
    show_locals: bool = False
    may_leave_work: bool = False  # for a later task of the same test to finish
    debugs: bool = False  # it needs the error of the task before
    keeps_error: bool = False


class HangUp(NamedTuple):
    """To an idle rank: close the backend's connections, which frees the peers that wait."""


class Answer(NamedTuple):
    """To a rank that asked."""

    value: Any = None
    error: BaseException | None = None


class Ask(NamedTuple):
    topic: str
    body: Any


class Tell(NamedTuple):
    topic: str
    body: Any


class Failing(NamedTuple):
    """Sent ahead of Done, because showing a frame's variables can hang or crash the rank."""

    failure: Failure


class Traffic(NamedTuple):
    """A rank's collectives in this test or example."""

    tallies: dict[int, tuple[int, int]]  # by channel: its calls, and the channel's members
    forgotten: list[Call]  # started by the user's code, and never waited for
    given_up: tuple[int, ...] = ()  # channels on which a call timed out, so that nobody owes it one


class Health(NamedTuple):
    """A rank's side of the question whether the pool can serve another test."""

    reusable: bool
    counters: dict[str, int]  # ranks that report the same name must report the same number
    traffic: Traffic | None  # None with the collective checks off


class Done(NamedTuple):
    result: Any
    failure: Failure | None
    health: Health


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def receive(connection: socket.socket) -> Any:
    """Block for one message. Raises EOFError once the other side has gone."""
    (length,) = _LENGTH.unpack(_receive_exactly(connection, _LENGTH.size))
    return pickle.loads(_receive_exactly(connection, length))


def take_messages(buffer: bytearray) -> Iterator[Any]:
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
