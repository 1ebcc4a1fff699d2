"""The kind of device ``sim``: plain tensors on ``sim:<index>``, with values computed on the CPU.

Installing it makes sim the process's accelerator for good, so only sim ranks do. This package leans
on torch's private APIs throughout; tests/sim fails plainly when one moves.
"""

import warnings
from contextlib import AbstractContextManager
from types import FrameType
from typing import TYPE_CHECKING

from harness import backends
from harness.cuda import nvtx_range
from harness.devices import DeviceKind, Launch, Seat

if TYPE_CHECKING:
    import torch


class Sim(DeviceKind):
    """The simulated accelerator, under a name of its own."""

    name = device_type = "sim"
    preload = ("harness.sim.parts",)

    def traits(self, backend: str) -> backends.Backend:
        real = backends.named(backend)
        return backends.SIMULATED_NCCL if real in (backends.GLOO, backends.NCCL) else real

    def set_up(self, index: int, seat: Seat, has_group: bool) -> None:
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

        from harness.sim import backward, machine, module, parts

        machine.set_up(index, seat.local_size)
        guard = backward.DeviceGuard()
        _setup_privateuseone_for_python_backend(self.device_type, module, device_guard=guard)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about each kernel that is replaced
            for part in parts.PARTS:
                part.install()
        super().set_up(index, seat, has_group)

    def group_arguments(self, backend: str, device: "torch.device") -> dict[str, object]:
        from harness.sim import distributed

        return {"backend": distributed.backend_for(backend)}

    def collective_launcher(self) -> Launch:
        from harness.sim import distributed

        return distributed.launch

    def named_range(self, name: str) -> AbstractContextManager[None]:
        return nvtx_range(name)

    def resolve(self, device: "torch.device") -> "torch.device":
        from harness.sim import machine

        resolved: torch.device = machine.rename(device)
        return resolved

    def is_uninitialised(self, tensor: "torch.Tensor") -> bool:
        from harness.sim import memory

        return memory.holds_poison(tensor)

    def may_interrupt(self, frame: FrameType) -> bool:
        """C++ calls the device guard where an exception would abort the process."""
        from harness.sim import backward

        return frame.f_code is not backward.DeviceGuard.type_.__code__
