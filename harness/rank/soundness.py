"""Whether a rank's device and communicators can go on after a failure."""

import contextlib

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from harness.errors import HarnessError
from harness.rank import groups
from harness.rank.runtime import Runtime


def check(runtime: Runtime) -> None:
    """A task that raises, or hangs, if they cannot. A failed assert harms neither."""
    runtime.synchronize()  # a kernel's error stays with its process, and is raised again here
    if c10d._world.pg_coalesce_state:
        raise HarnessError("a batch of collectives was left open")
    device = runtime.world.device
    for group in groups.alive():
        if (error := _error_of(group, device)) != "SUCCESS":
            raise HarnessError(f"the communicator of group {group.group_name} has a {error}")


def _error_of(group: dist.ProcessGroup, device: torch.device) -> str:
    with contextlib.suppress(AttributeError, RuntimeError):  # only NCCL keeps one to ask for
        return str(group._get_backend(device).get_error().name)
    return "SUCCESS"
