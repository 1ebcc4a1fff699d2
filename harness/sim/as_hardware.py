"""The simulator as a machine's own GPUs, which is what every process under harness-sim finds."""

import uuid
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from types import FrameType

from harness.cuda import Cuda, gpus
from harness.devices import Launch
from harness.sim import SimCuda
from harness.tracing.logs import Log


def gpu_names(count: int) -> list[str]:
    """As ``CUDA_VISIBLE_DEVICES`` may have them."""
    return [f"GPU-{uuid.UUID(int=slot + 1)}" for slot in range(count)]


def visible_slots(count: int) -> list[int]:
    """Which of the machine's GPUs ``CUDA_VISIBLE_DEVICES`` now shows, in its order."""
    names = gpu_names(count)
    return [*map(names.index, gpus.chosen_from(names))]


def install(count: int, seed: Callable[[int], int]) -> None:
    """Give this process a machine with that many GPUs, none of them initialised yet."""
    from harness.sim import machine, naming, parts
    from harness.sim.torch_cuda import identity

    machine.set_up(SimCuda.name, SimCuda.device_type, count=count, own_index=0, first_index=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns about each kernel that is replaced
        naming.as_cuda()
        for part in parts.AS_CUDA:
            part.install()
    identity.start_at_first_use(lambda: visible_slots(count), seed)


class SimulatedCuda(Cuda):
    """``cuda`` under harness-sim. All that can stay as it is for real GPUs does."""

    is_simulated_hardware = True
    why_absent = "Check CUDA_VISIBLE_DEVICES"

    def count_without_torch(self) -> int:
        return len(gpus.visible())

    def collective_launcher(self) -> Launch:
        return SimCuda().collective_launcher()

    def tracing(self, log: Log) -> AbstractContextManager[object]:
        return SimCuda().tracing(log)

    def configure_checks(self, *, verify: bool, allow_hazards: Collection[str]) -> None:
        SimCuda().configure_checks(verify=verify, allow_hazards=allow_hazards)

    def conclude(self, error: BaseException | None) -> BaseException | None:
        return SimCuda().conclude(error)

    def may_interrupt(self, frame: FrameType) -> bool:
        return SimCuda().may_interrupt(frame)
