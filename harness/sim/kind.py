"""The simulator as a kind of device. The driver imports this, so only its ranks import torch."""

import contextlib
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING

from harness import backends, gpu_models
from harness.cuda import Cuda, gpus, nvtx_range
from harness.devices import DeviceKind, Launch, Seat

if TYPE_CHECKING:
    import torch

    from harness.tracing.logs import Log


class _Simulated(DeviceKind):
    """What the marker's simcuda and harness-sim's cuda have in common."""

    def collective_launcher(self) -> Launch:
        from harness.sim.nccl.launcher import Launcher

        return Launcher()

    def watch_waits(self, observer: object) -> None:
        from harness.sim.machine import machine

        machine.observers.add(observer)

    def tracing(self, log: "Log") -> AbstractContextManager[object]:
        from harness.sim import tracing

        return tracing.recording(log)

    def configure_checks(self, *, verify: bool, allow_hazards: Collection[str]) -> None:
        from harness.sim.races import checker

        checker.configure(verify=verify, allow_hazards=allow_hazards)

    def conclude(self, error: BaseException | None) -> BaseException | None:
        from harness.sim.machine.pending import pending
        from harness.sim.races import findings

        if error is not None:  # its peers may never come, and the hang would hide the cause
            pending.settle()
        return findings.conclude(error)

    @contextlib.contextmanager
    def explaining_peak(self, device: "torch.device") -> Iterator[Callable[[], str]]:
        from harness.sim.memory import usage

        def explain() -> str:
            split = used.breakdown(peak)
            parts, lines = split.describe_parts(), split.describe_lines()
            return "\n".join(["At the peak:", *parts, "The largest lines:", *lines])

        with (used := usage.by_device[device.index]).watching() as peak:
            yield explain

    def release_workspaces(self) -> None:
        from harness.sim.torch_api import statistics

        statistics.clear_workspaces()

    def allocate_workspaces(self) -> None:
        from harness.sim.machine import machine
        from harness.sim.ops import workspaces

        for for_backward in (False, True):
            workspaces.take_for_cublas(machine.current_index(), for_backward)

    def may_interrupt(self, frame: FrameType) -> bool:
        """Forbid it in the device guard, where an exception would abort the process."""
        from harness.sim.torch_api import backward

        return frame.f_code is not backward.DeviceGuard.type_.__code__


class SimCuda(_Simulated):
    """``simcuda``: a machine with one simulated GPU for each rank."""

    name = "simcuda"
    device_type = "cuda"
    backend = "nccl"
    preload = ("harness.sim.install",)
    has_gpu_model = has_torch_cuda = can_prepare = True
    needs_dynamo = False
    _is_prepared = False
    _counter = "allocated_bytes"

    def traits(self, backend: str) -> backends.Backend:
        real = backends.named(backend)
        return backends.SIMULATED_NCCL if real is backends.NCCL else real

    def prepare(self, count: int) -> None:
        from harness.sim import install

        install.install(count)
        self._is_prepared = True

    def set_up(self, index: int, seat: Seat, has_group: bool) -> None:
        from harness.sim.machine import machine

        if not self._is_prepared:
            self.prepare(seat.local_size)
        first = seat.node * seat.local_size
        machine.driver.place(range(first, first + seat.local_size), seat.nodes)
        machine.driver.is_forked = False  # the process that prepared it has not used it
        self._index_for_tests = index if has_group else 0  # so that a forgotten set_device shows
        super().set_up(index, seat, has_group)

    def choose_gpus(self, model: gpu_models.GpuModel | None, shared: int | None) -> None:
        from harness.sim import install
        from harness.sim.memory.sharing import SharedGpus

        install.choose_gpus(
            model or gpu_models.DEFAULT, None if shared is None else SharedGpus(shared)
        )
        self._counter = "requested_bytes" if model is None else "allocated_bytes"

    def choose_compiler(self, inductor: bool) -> None:
        from harness.sim.machine import machine

        machine.runs_inductor = inductor

    def leave_out_values(self, routing: str) -> None:
        from harness.sim import install
        from harness.sim.machine import limits, machine

        def warn(how: str, line: object, decides_shape: bool) -> None:
            why = "Under shapes_only it is made up" + ", and may decide a shape" * decides_shape
            limits.warn_unchecked(f"a stand-in that {how} read", why)

        install.leave_out_values(routing)
        machine.observers.add(SimpleNamespace(stand_in_read=warn))

    def group_arguments(self, backend: str, device: "torch.device") -> dict[str, object]:
        from harness.sim.nccl import groups

        return groups.group_arguments(backend, device)

    def named_range(self, name: str) -> AbstractContextManager[None]:
        return nvtx_range(name)

    def synchronize(self, device: "torch.device") -> None:
        """Order nothing: a real wait would stand in for one that the test lacks."""
        from harness.sim import install
        from harness.sim.machine import machine

        machine.finish_awaited_work()
        install.end_all_work()

    def reset(self, device: "torch.device") -> None:
        from harness.sim import install

        install.reset(self._index_for_tests)

    def observing(self, observer: Callable[["torch.Tensor"], None]) -> AbstractContextManager[None]:
        from harness.sim.machine import machine

        return machine.observers.including(SimpleNamespace(created=observer))

    def allocated(self) -> int:
        from harness.sim.memory import usage

        used = (index for index, each in tuple(usage.by_device.items()) if each.allocated)
        return sum(self.memory_of(index)[0] for index in used)

    def memory_of(self, device: "torch.device | int") -> tuple[int, int]:
        """Count exact bytes, which no cache can sway, unless the test names a card or size."""
        counter = self.module.memory_stats_as_nested_dict(device)[self._counter]["all"]
        return counter["current"], counter["peak"]

    def is_uninitialised(self, tensor: "torch.Tensor") -> bool:
        from harness.sim.memory import storages

        return storages.holds_poison(tensor)


class SimulatedCuda(_Simulated, Cuda):
    """``cuda`` under harness-sim. All that can stay as it is for real GPUs does."""

    is_simulated_hardware = True
    why_absent = "Check CUDA_VISIBLE_DEVICES"

    def count_without_torch(self) -> int:
        return len(gpus.visible())


def gpu_names(slots: range) -> list[str]:
    """The UUIDs of harness-sim's GPUs, as ``CUDA_VISIBLE_DEVICES`` may have them."""
    return [f"GPU-{uuid.UUID(int=slot + 1)}" for slot in slots]


def visible_slots(slots: range) -> list[int]:
    """Which of a node's GPUs ``CUDA_VISIBLE_DEVICES`` now shows, in its order."""
    names = gpu_names(slots)
    return [slots[names.index(name)] for name in gpus.chosen_from(names)]
