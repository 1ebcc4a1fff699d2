"""Under the name sim, a group for accelerators only has the backend ``sim:gloo``."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from harness._util.patching import wrap
from harness.sim import communicators, machine
from harness.sim.distributed import is_sim_only

_is_bound = False  # whether all groups take only the rank's own device


def backend_for(requested: str) -> str:
    """The backend of a sim rank's default group: only a ``cpu:`` part admits CPU tensors.

    On GPUs the harness binds that group to the rank's device, and the later groups inherit that.
    """
    global _is_bound
    _is_bound = True
    return _translate(requested if ":" in requested else f"sim:{requested}")


def _translate(backend: str) -> str:
    if backend == "nccl":
        return "sim:gloo"
    if ":" not in backend:
        return backend
    pairs = dict(part.split(":", 1) for part in backend.split(",") if ":" in part)
    accelerator = pairs.get("sim", pairs.get("cuda", "gloo")).replace("nccl", "gloo")
    return ",".join([*([f"cpu:{pairs['cpu']}"] if "cpu" in pairs else []), f"sim:{accelerator}"])


def _install_communicators() -> None:
    @wrap(dist.ProcessGroup, "_register_backend")
    def register(
        original: Any,
        group: dist.ProcessGroup,
        device: torch.device,
        backend_type: Any,
        backend: Any = None,
    ) -> None:
        original(group, device, backend_type, backend)
        if device.type == machine.TYPE and backend is not None and backend.name() == "gloo":
            store = dist.PrefixStore("devices", group.get_group_store())
            made = communicators.Communicator(store, group.rank(), group.size(), is_strict=False)
            made.membership.assume(machine.own_device(), is_bound=_is_bound)
            communicators.attach(group, made, group._get_backend(device))  # type: ignore[arg-type]


def _install_device_choices() -> None:
    """Where torch looks for the name "nccl" to choose the accelerator."""
    # Only here, because it is too slow for simcuda's start.
    from torch.distributed._shard.sharded_tensor import ShardedTensor

    def barrier(
        original: Any,
        group: Any = None,
        async_op: bool = False,
        device_ids: Any = None,
        **rest: Any,
    ) -> Any:
        """Name the device, as a bound NCCL group would, or torch warns that it is guessing."""
        if is_sim_only(group or dist.group.WORLD):
            device_ids = device_ids or [machine.own_device().index]
        return original(group, async_op, device_ids, **rest)

    for owner in (dist, c10d):
        wrap(owner, "barrier")(barrier)

    @wrap(ShardedTensor, "_get_preferred_device")
    def preferred_device(original: Any, tensor: ShardedTensor) -> Any:
        return machine.own_device() if is_sim_only(tensor._process_group) else original(tensor)


def install() -> None:
    _install_communicators()
    _install_device_choices()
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
