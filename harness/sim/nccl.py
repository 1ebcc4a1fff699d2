"""Under the name simcuda, gloo stands in torch's place for NCCL, so that its NCCL paths run."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_alive: list[object] = []  # C++ keeps a backend, but not the Python object around it


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options(dist.ProcessGroupGloo._Options):  # type: ignore[name-defined,misc]
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__()
            self.is_high_priority_stream = is_high_priority_stream

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any) -> None:
        super().__init__(store, rank, size, timeout=options._timeout)
        _alive.append(self)


def group_arguments(backend: str, device: torch.device) -> dict[str, object]:
    """The keyword arguments of a simcuda rank's ``init_process_group``."""
    return {"backend": backend}


def install() -> None:
    vars(torch.cuda.nccl)["version"] = lambda: (2, 27, 5)
    vars(c10d).update(_NCCL_AVAILABLE=True, ProcessGroupNCCL=ProcessGroupNCCL)
    vars(dist)["ProcessGroupNCCL"] = ProcessGroupNCCL
