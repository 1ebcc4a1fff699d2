"""What the command line asked for. It reaches every process in an environment variable."""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence

from harness import devices, gpu_models
from harness._util import fault_plans, scratch
from harness.options import ROUTINGS, Options, parse_options
from harness.sim.memory.sharing import SharedGpus

EXPECTED_TIMEOUTS = 20.0
TIMEOUT = 600.0  # as NCCL's


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of one run of harness-sim. Every field must survive JSON."""

    gpus: int  # on each node
    folder: str  # private to this run, and removed after it
    seed: int = 0
    verify: bool | None = None
    same_line: bool = False
    allow_hazards: Sequence[str] = ()
    expected_timeouts: float = EXPECTED_TIMEOUTS  # a shorter timeout may be meant to run out
    gpu_model: str = gpu_models.DEFAULT.name
    gpu_memory: int | None = None
    shapes_only: bool = False
    routing: str = ROUTINGS[0]
    inductor: bool | None = None
    trace: str | None = None
    report: str | None = None
    faults: Sequence[str] = ()
    syncs: bool = False
    packages: Sequence[str] = ()
    timeout: float = TIMEOUT
    nodes: int = 1
    node: int = 0  # that of the process which has these settings
    world_size: int | None = None  # if harness-sim starts the ranks itself
    ranks: Sequence[int] = ()  # those that it starts

    @classmethod
    def inherited(cls, variable: str) -> "Settings":
        return cls(**json.loads(variable))

    def as_variables(self) -> dict[str, str]:
        return {devices.SIMULATION: json.dumps(dataclasses.asdict(self))}

    @property
    def gpu(self) -> gpu_models.GpuModel:
        return gpu_models.chosen(gpu_models.MODELS[self.gpu_model], self.gpu_memory)

    @property
    def slots(self) -> range:
        """This node's GPUs, by their numbers among those of all nodes."""
        return range(self.node * self.gpus, (self.node + 1) * self.gpus)

    def shared_gpus(self) -> SharedGpus:
        return _open_shared_gpus(os.path.join(self.folder, "gpus"))

    @property
    def socket_path(self) -> str:
        return os.path.join(self.folder, "socket")

    @property
    def figures_folder(self) -> str:
        return os.path.join(self.folder, "figures")

    @property
    def logs_folder(self) -> str:
        return os.path.join(self.folder, "logs")

    @property
    def diverted_folder(self) -> str:
        return os.path.join(self.folder, "diverted")

    @property
    def seeds_folder(self) -> str:
        return os.path.join(self.folder, "seeds")

    @property
    def planned_faults(self) -> tuple[fault_plans.PlannedFault, ...]:
        return fault_plans.parse(self.faults, self.world_size or self.gpus * self.nodes)

    def options(self) -> Options:
        """Return the settings as the checks take them from a marker."""
        given = {
            "device": "simcuda",
            "init": False,
            "timeout": self.expected_timeouts,
            "verify": self.verify,
            "same_line": self.same_line,
            "allow_hazards": self.allow_hazards,
        }
        return dataclasses.replace(parse_options(self.gpus, given), faults=self.planned_faults)


@functools.cache  # a process must open it only once
def _open_shared_gpus(path: str) -> SharedGpus:
    try:
        return SharedGpus(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except FileNotFoundError:  # this process has outlived the command
        return SharedGpus(scratch.memory_file("harness-gpus"))
