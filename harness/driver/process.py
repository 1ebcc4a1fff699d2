"""One rank's process, as the driver sees it. Nothing here blocks on the rank."""

import contextlib
import os
import select
import selectors
import socket

from harness.driver import stacks
from harness.driver.hosts import Host
from harness.wire import messages
from harness.wire.bulk import Bulk
from harness.wire.frames import Frame

_CHUNK = 1 << 18
STREAMS = ("stdout", "stderr")


class RankProcess:
    """The driver's sockets and pipes to one rank. The crew owns it."""

    def __init__(
        self, rank: int, selector: selectors.BaseSelector, host: Host, lines: dict[str, int]
    ) -> None:
        self.rank = rank
        self.pid: int | None = None
        self.exit_code: int | None = None  # stays None if the fork server died first
        self.dead = False  # it will never run again, though it may still be exiting
        self.gone = False  # its lifeline has said so too
        self.hang_up_thread = 0  # the id of the harness's own, once the rank has started
        self.stack_text = bytearray()
        self._selector = selector
        self.host = host
        self._inbox = bytearray()
        self._outbox: list[memoryview | Bulk] = []
        self._awaiting_room = False
        self._status = b""
        self._sources = dict(lines)
        self._lifeline = socket.socket(fileno=lines.pop("lifeline"))
        self._channel = socket.socket(fileno=lines.pop("channel"))
        self._pipes = lines
        for name, descriptor in self._sources.items():
            os.set_blocking(descriptor, False)
            selector.register(descriptor, selectors.EVENT_READ, (self, name))

    def send(self, *pieces: bytes | Bulk) -> None:
        self._outbox += (each if isinstance(each, Bulk) else memoryview(each) for each in pieces)
        self.flush()

    def flush(self) -> None:
        try:
            while self._outbox:
                if isinstance(piece := self._outbox[0], Bulk):
                    socket.send_fds(self._channel, [b"!"], [piece.descriptor])
                elif rest := piece[self._channel.send(piece) :]:
                    self._outbox[0] = rest
                    continue
                del self._outbox[0]
        except BlockingIOError:
            pass
        except OSError:  # the lifeline reports the death
            self._outbox.clear()
        if self._awaiting_room != bool(self._outbox) and "channel" in self._sources:
            self._awaiting_room = bool(self._outbox)
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._outbox else 0)
            self._selector.modify(self._channel, events, (self, "channel"))

    def read(self, source: str) -> bytes:
        """What ``source`` has ready, perhaps nothing."""
        if source not in self._sources:
            return b""
        try:
            data = os.read(self._sources[source], _CHUNK)
        except BlockingIOError:
            return b""
        except (ConnectionError, TimeoutError):
            data = b""
        if not data:
            self._selector.unregister(self._sources.pop(source))
        return data

    def read_messages(self) -> list[object]:
        while data := self.read("channel"):
            self._inbox += data
            if len(data) < _CHUNK:
                break
        return list(messages.take_messages(self._inbox))

    def read_stacks(self) -> None:
        while data := self.read("stacks"):
            self.stack_text += data

    def threads(self) -> list[list[Frame]]:
        """The stacks that it has written."""
        return stacks.parse(bytes(self.stack_text), self.hang_up_thread)

    def read_lifeline(self) -> None:
        while data := self.read("lifeline"):
            self._status += data
        numbers = [int(line) for line in self._status.split(b"\n")[:-1]]
        self.pid, self.exit_code = [*numbers, None, None][:2]
        is_orphan = self.exit_code is None and not self.gone and "lifeline" not in self._sources
        if is_orphan and self.pid is not None:  # with the fork server dead, its children are ours
            self.host.kill_group(self.pid)
        self.gone = self.exit_code is not None or "lifeline" not in self._sources
        self.dead |= self.gone

    def signal(self, number: int) -> None:
        if self.pid is not None and not self.dead:
            self.host.signal(self.pid, number)

    def has_exited(self) -> bool:
        """Whether the rank has exited. This leaves the news for whoever waits for it."""
        if self.dead or self.pid is None:
            return True
        news = select.poll()
        news.register(self._lifeline, select.POLLIN)
        return bool(news.poll(0))

    def sent_if_asleep(self) -> int | None:
        if self.dead:
            return 0
        return None if self.pid is None else self.host.sent_if_asleep(self.pid)

    def dismiss(self) -> None:
        """Let an idle rank run its exit handlers and go."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.dead = self.gone = True
        self._sources.clear()
        self._channel.close()
        self._lifeline.close()
        while self._pipes:
            os.close(self._pipes.popitem()[1])
