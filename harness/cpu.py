"""The kind of device ``cpu``."""

from typing import TYPE_CHECKING

from harness.devices import DeviceKind

if TYPE_CHECKING:
    import torch


class Cpu(DeviceKind):
    """All ranks share the one CPU, which has no streams, and whose memory torch does not count."""

    name = device_type = "cpu"
    is_accelerator = False
    needs_dynamo = False

    def device(self, index: int) -> "torch.device":
        import torch

        return torch.device(self.device_type)
