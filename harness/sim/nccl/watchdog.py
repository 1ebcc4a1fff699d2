"""torch's watchdog for NCCL: a thread that ends the process when a call outlasts its timeout.

Its clock stops while another process runs a simulated kernel, which a GPU would have long finished.
"""

import enum
import math
import os
import resource
import sys
import threading

import torch.distributed as dist

from harness._compat.autograd import unobserved
from harness.sim.machine.activity import activity
from harness.sim.machine.pending import pending
from harness.sim.nccl.transfers import Transfer

_LOOKS = 50  # in one timeout, at least
# A peer that is gone cannot come. The call hangs only this long, so that a launcher acts first.
LOST_PEER_SECONDS = 10.0


class Handling(enum.Enum):
    """What a timeout does, by ``TORCH_NCCL_ASYNC_ERROR_HANDLING`` and ``_BLOCKING_WAIT``."""

    LOG = enum.auto()
    RAISE = enum.auto()  # in the program's next wait, after the communicator is aborted
    END_PROCESS = enum.auto()

    @classmethod
    def chosen(cls, blocks_in_wait: bool) -> "Handling":
        names = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"
        value = next(filter(None, map(os.environ.get, names)), "3")
        if value not in ("0", "1", "2", "3"):
            raise RuntimeError(
                f"Invalid value for environment variable: {names[0]}. It is {value!r}. Set it to "
                "a number from 0 to 3."
            )
        if blocks_in_wait or value == "2":
            return cls.RAISE
        return cls.LOG if value == "0" else cls.END_PROCESS


class Watchdog:
    """There is one in a process. Its thread starts with the first call that has a timeout."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._watched: dict[Transfer, Handling] = {}
        self._seconds = math.inf  # between its looks
        self._has_news = threading.Event()
        self._thread: threading.Thread | None = None
        self._until_pruning = 64

    def watch(self, transfer: Transfer, handling: Handling) -> None:
        if transfer.timeout == math.inf:
            return
        self._watched[transfer] = handling
        self._until_pruning -= 1
        if self._until_pruning <= 0:
            self._until_pruning = 64 + len(self._open())
        if (seconds := transfer.timeout / _LOOKS) < self._seconds:
            self._seconds = seconds
            with unobserved():
                self._has_news.set()
                if self._thread is None:
                    self._thread = threading.Thread(target=self._keep_watch, daemon=True)
                    self._thread.start()

    def outlast_peer(self, handling: Handling, transfer: Transfer) -> bool:
        """Keep a call hanging whose peer has gone, unless the harness has ended that peer."""
        if hangs := transfer.follower.may_lose_peers():
            transfer.timeout = min(transfer.timeout, transfer.waited + LOST_PEER_SECONDS)
            self.watch(transfer, Handling.RAISE if handling is Handling.LOG else handling)
        return hangs

    def _open(self) -> list[Transfer]:
        for transfer in tuple(self._watched):
            if transfer.is_over or transfer not in pending.tasks:
                self._watched.pop(transfer, None)
        return list(self._watched)

    def _keep_watch(self) -> None:
        with unobserved():
            while True:
                seconds, before = self._seconds, self._open()
                if self._has_news.wait(None if seconds == math.inf else seconds):
                    self._has_news.clear()
                elif not before:
                    self._rest()
                elif not activity.is_busy_elsewhere():
                    self._count(before, seconds)

    def _rest(self) -> None:
        seconds, self._seconds = self._seconds, math.inf  # first, so that a new call wakes it
        if self._watched:
            self._seconds = min(seconds, self._seconds)

    def _count(self, transfers: list[Transfer], seconds: float) -> None:
        for transfer in transfers:
            if not (transfer.wait(0) or transfer.is_buffered) and transfer in self._watched:
                transfer.waited += seconds
                if transfer.waited >= transfer.timeout:
                    self._time_out(transfer)

    def _time_out(self, transfer: Transfer) -> None:
        words = timeout_words(transfer, transfer.timeout)
        if (handling := self._watched.get(transfer)) is Handling.RAISE:
            transfer.fail(dist.DistBackendError(words))
        elif handling is Handling.LOG:
            print(words, file=sys.stderr, flush=True)
            self._watched.pop(transfer, None)
        elif transfer.follower.timed_out(words):
            advice = "To avoid data inconsistency, we are taking the entire process down."
            os.write(2, f"{words} {advice}\n".encode(errors="replace"))
            _abort_without_core_file()
        else:  # a debugger holds a rank
            transfer.waited = 0.0


def timeout_words(transfer: Transfer, seconds: float) -> str:
    """Begin with torch's words, by which programs and people know it."""
    outcome = f"ran for {seconds * 1000:.0f} milliseconds before timing out"
    if transfer.is_lost:
        outcome = "can only time out, since a peer has exited or aborted the group"
    subject, late = transfer.follower.describe(transfer.name)
    return f"Watchdog caught collective operation timeout: {subject} {outcome}.{late}"


def _abort_without_core_file() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()


watchdog = Watchdog()
