"""What a simulated device tells the collective checks of its streams' and the host's waits."""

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
