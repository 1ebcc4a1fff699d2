"""The kinds of device ``sim`` and ``simcuda``: plain tensors whose values the CPU computes.

Installing it makes the simulator the process's accelerator for good, so only its ranks do. This
package leans on torch's private APIs throughout; tests/sim fails plainly when one moves.
"""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from harness import backends
from harness.cuda import nvtx_range
from harness.devices import DeviceKind, Launch, Seat

if TYPE_CHECKING:
    import torch

    from harness.tracing.logs import Log


class Sim(DeviceKind):
    """The simulated accelerator, under a name of its own."""

    name = device_type = "sim"
    preload = ("harness.sim.parts",)
    can_prepare = True
    _is_prepared = False

    def traits(self, backend: str) -> backends.Backend:
        real = backends.named(backend)
        return backends.SIMULATED_NCCL if real in (backends.GLOO, backends.NCCL) else real

    def prepare(self, count: int) -> None:
        from harness.sim import machine

        machine.set_up(self.name, self.device_type, count=count, own_index=0, first_index=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about each kernel that is replaced
            self._install()
        self._is_prepared = True

    def set_up(self, index: int, seat: Seat, has_group: bool) -> None:
        from harness.sim import machine

        if not self._is_prepared:
            self.prepare(seat.local_size)
        machine.is_forked = False  # the process that prepared it has not used it
        first = self._first_index(index)
        machine.set_up(
            self.name, self.device_type, count=seat.local_size, own_index=index, first_index=first
        )
        self._index_for_tests = index if has_group else first
        super().set_up(index, seat, has_group)

    def _first_index(self, own_index: int) -> int:
        """The device on which a thread starts, and a rank that makes its own group."""
        return own_index

    def _install(self) -> None:
        from harness.sim import naming, parts

        naming.as_sim()
        for part in parts.AS_SIM:
            part.install()

    def group_arguments(self, backend: str, device: "torch.device") -> dict[str, object]:
        from harness.sim import gloo_groups

        return {"backend": gloo_groups.backend_for(backend)}

    def collective_launcher(self) -> Launch:
        from harness.sim import distributed

        return distributed.launch

    def named_range(self, name: str) -> AbstractContextManager[None]:
        return nvtx_range(name)

    def synchronize(self, device: "torch.device") -> None:
        """A kernel raises at once here, and this must not stand in for a wait that is missing."""
        from harness.sim.op_rules import asserts
        from harness.sim.races import tracking

        asserts.clear()
        tracking.start_afresh()  # what a body leaves queued is no concern of the next

    def reset(self, device: "torch.device") -> None:
        from harness.sim import machine
        from harness.sim.op_rules import asserts
        from harness.sim.races import lifecycle
        from harness.sim.torch_cuda import statistics

        asserts.clear()
        lifecycle.reset()
        statistics.lift_limits()
        machine.exchange_index(self._index_for_tests)

    @contextmanager
    def observing(self, observer: Callable[["torch.Tensor"], None]) -> Iterator[None]:
        from harness.sim import memory

        memory.observers.append(observer)
        try:
            yield
        finally:
            memory.observers.remove(observer)

    def tracing(self, log: "Log") -> AbstractContextManager[object]:
        from harness.sim import tracing

        return tracing.recording(log)

    def allocated(self) -> int:
        from harness.sim import usage

        return sum(each.allocated for each in tuple(usage.by_device.values()))

    def limit_memory(self, device: "torch.device", nbytes: int | None) -> None:
        from harness.sim import usage

        usage.configure(nbytes, round_up=nbytes is not None)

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


class SimCuda(Sim):
    """The same simulator, answering as CUDA and NCCL."""

    name = "simcuda"
    device_type = "cuda"
    backend = "nccl"
    has_torch_cuda = True
    needs_dynamo = False

    def traits(self, backend: str) -> backends.Backend:
        real = backends.named(backend)
        return backends.SIMULATED_NCCL if real is backends.NCCL else real

    def configure_checks(self, *, verify: bool, allow_hazards: Collection[str]) -> None:
        from harness.sim.races import tracking

        tracking.configure(verify=verify, allow_hazards=allow_hazards)

    def conclude(self, error: BaseException | None) -> BaseException | None:
        from harness.sim.races import findings

        return findings.conclude(error)

    def _first_index(self, own_index: int) -> int:
        return 0  # as on CUDA, so that a forgotten set_device shows

    def _install(self) -> None:
        from harness.sim import naming, parts

        naming.as_cuda()
        for part in parts.AS_CUDA:
            part.install()

    def group_arguments(self, backend: str, device: "torch.device") -> dict[str, object]:
        from harness.sim import nccl

        return nccl.group_arguments(backend, device)
