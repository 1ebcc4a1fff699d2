"""A rank's line to its driver."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any, cast

from harness.errors import HarnessError
from harness.wire import messages

_current: "Link | None" = None


def current() -> "Link":
    assert _current is not None, "this process is not a rank"
    return _current


class Link:
    """A rank's connection to its driver. Any thread may use it, and a forked child may not."""

    def __init__(self, descriptor: int) -> None:
        global _current
        _current = self
        self._connection = socket.socket(fileno=descriptor)
        self._connection.settimeout(None)
        self._pid = os.getpid()
        self._sending = threading.RLock()
        self._asking = threading.RLock()
        self.in_task = False
        self.mid_message = False  # an interrupt now would tear the message

    def in_rank_process(self) -> bool:
        return os.getpid() == self._pid

    def send(self, message: object) -> None:
        data = messages.encode(message)
        with self._sending, self._whole():
            self._connection.sendall(data)

    def receive(self) -> Any:
        with self._asking, self._whole():
            return messages.receive(self._connection)

    def tell(self, notice: messages.Notice) -> None:
        if self.in_rank_process():
            self.send(notice)

    def ask(self, question: messages.Question[messages.Reply]) -> messages.Reply:
        if not (self.in_task and self.in_rank_process()):
            raise HarnessError(
                f"{type(question).__name__} needs the driver, which only a rank's own process can "
                "reach, and only while its test runs."
            )
        with self._asking, self._whole():
            self.send(question)
            answer: messages.Answer = self.receive()
        if answer.error is not None:
            raise answer.error
        return cast(messages.Reply, answer.value)

    @contextlib.contextmanager
    def untimed_imports(self) -> Iterator[None]:
        """Stop the timeout's clock if the block imports anything: that is start-up, not test."""
        spy = _ImportSpy(self)
        sys.meta_path.insert(0, spy)
        try:
            yield
        finally:
            sys.meta_path.remove(spy)
            if spy.saw_import:
                self.tell(messages.Pause(False))

    @contextlib.contextmanager
    def untimed(self) -> Iterator[None]:
        self.tell(messages.Pause(True))
        try:
            yield
        finally:
            self.tell(messages.Pause(False))

    @contextlib.contextmanager
    def _whole(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # interrupts land in the main thread only
            return
        before, self.mid_message = self.mid_message, True
        try:
            yield
        finally:
            self.mid_message = before


class _ImportSpy:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.saw_import = False

    def find_spec(self, *_: object, **__: object) -> None:
        if not self.saw_import:
            self.saw_import = True
            self._link.tell(messages.Pause(True))
