"""What a simulated device tells the collective checks of its streams' and the host's waits."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch.distributed as dist


class WaitObserver(Protocol):
    """An observer defines the methods that it needs. Each is called in the waiting thread.

    A stream has a ``device_index`` and a ``stream_id``. An event is known only by its identity.
    """

    def event_recorded(self, event: Any, stream: Any) -> None: ...

    def stream_waited(self, stream: Any, event: Any) -> None: ...

    def host_waiting(self, event: Any) -> None:
        """Also for an op that makes the host wait, such as ``item()`` or a blocking copy."""

    def device_synchronizing(self, index: int) -> None:
        """It may block the host, as may the next."""

    def group_destroying(self, group: dist.ProcessGroup) -> None:
        """NCCL first lets the group's calls end, and the host waits for that."""


class Follower:
    """The checks' side of one call that returns at its launch. This one knows nothing of it."""

    def block(self, wait: Callable[[], object]) -> None:
        """The host waits for the call to end."""
        wait()

    def failed(self, error: BaseException) -> None:
        """The program is about to get the call's error."""

    def lost_peer(self) -> None:
        """A member has closed its connection. Any thread may find that out."""

    def may_lose_peers(self) -> bool:
        """Whether a peer that is gone has died or given up, and was not stopped by the harness."""
        return False

    def describe(self, name: str) -> tuple[str, str]:
        """Name the call, and give a sentence on who has not made it."""
        return name, ""

    def timed_out(self, words: str) -> bool:
        """Report that the watchdog is due to end the process, and return whether it is to."""
        return True


class _Launching(threading.local):
    follower = Follower()  # of the call that this thread is launching


launching = _Launching()
