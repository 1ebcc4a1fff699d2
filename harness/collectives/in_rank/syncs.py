"""How a simulated device tells of the waits between its streams and the host.

A ``query()`` is left out: what it answers on a GPU is a matter of timing, so it proves no hang.
"""

import torch
import torch.distributed as dist


class Listener:
    """Each method is called in the waiting thread. Those for the host may block it."""

    def event_recorded(self, event: object, stream: torch.Stream) -> None:
        pass

    def stream_waited(self, stream: torch.Stream, event: object) -> None:
        pass

    def event_synchronized(self, event: object) -> None:
        pass

    def stream_synchronized(self, stream: torch.Stream) -> None:
        """Also for an op that makes the host wait, such as ``item()`` or a blocking copy."""

    def device_synchronized(self, index: int) -> None:
        pass

    def group_destroyed(self, group: dist.ProcessGroup) -> None:
        """NCCL first lets the group's calls end, and the host waits for that."""


listeners: list[Listener] = []
