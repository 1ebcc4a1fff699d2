"""Under the name sim, a group for accelerators only has the backend ``sim:gloo``."""

from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from harness._util.patching import wrap
from harness.sim import machine
from harness.sim.distributed import is_sim_only


def backend_for(requested: str) -> str:
    """The backend of a sim rank's default group: only a ``cpu:`` part admits CPU tensors."""
    return _translate(requested if ":" in requested else f"sim:{requested}")


def _translate(backend: str) -> str:
    if backend == "nccl":
        return "sim:gloo"
    if ":" not in backend:
        return backend
    pairs = dict(part.split(":", 1) for part in backend.split(",") if ":" in part)
    accelerator = pairs.get("sim", pairs.get("cuda", "gloo")).replace("nccl", "gloo")
    return ",".join([*([f"cpu:{pairs['cpu']}"] if "cpu" in pairs else []), f"sim:{accelerator}"])


def install() -> None:
    dist.Backend.backend_capability["gloo"].append("sim")
    dist.Backend.default_device_backend_map["sim"] = "gloo"
    name_backend = dist.Backend.__new__
    dist.Backend.__new__ = lambda cls, name: _translate(name_backend(cls, name))  # type: ignore[method-assign]

    @wrap(c10d, "_new_process_group_helper")
    def new_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        group, store = original(*args, **kwargs)
        if is_sim_only(group) and group._get_backend(machine.own_device()).name() == "gloo":
            group._set_default_backend(group.BackendType.GLOO)  # torch may leave it unset
        return group, store
