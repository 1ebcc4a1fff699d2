"""What the command line asked for. It reaches every process in an environment variable."""

import dataclasses
import json
import os
from collections.abc import Sequence

from harness import devices
from harness.options import Options, parse_options

EXPECTED_TIMEOUTS = 20.0


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of one run of harness-sim. Every field must survive JSON."""

    gpus: int
    folder: str  # private to this run, and removed after it
    seed: int = 0
    verify: bool | None = None
    same_line: bool = False
    allow_hazards: Sequence[str] = ()
    expected_timeouts: float = EXPECTED_TIMEOUTS  # a shorter timeout may be meant to run out
    gpu_memory: int | None = None
    trace: str | None = None

    @classmethod
    def inherited(cls, variable: str) -> "Settings":
        return cls(**json.loads(variable))

    def as_variables(self) -> dict[str, str]:
        return {devices.SIMULATION: json.dumps(dataclasses.asdict(self))}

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
    def seeds_folder(self) -> str:
        return os.path.join(self.folder, "seeds")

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
        return parse_options(self.gpus, given)
