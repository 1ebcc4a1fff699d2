"""Our backend takes NCCL's place in torch, so that its NCCL paths run.

In a CUDA build that also keeps the real NCCL from ever being made.
"""

import copy
import datetime
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import constants
from torch.distributed import distributed_c10d as c10d

from harness import backends
from harness._compat import groups
from harness._util import callers
from harness._util.patching import wrap
from harness.errors import CollectiveWarning
from harness.sim.nccl import communicators
from harness.sim.nccl.backend import DEFAULT_TIMEOUT, VERSION, ProcessGroupNCCL, unused_part

_CLASSES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
_NAMES = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy")
_NCCL, _GLOO = dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroup.BackendType.GLOO
_is_bound_by_harness = False


def group_arguments(backend: str, device: torch.device) -> dict[str, object]:
    """The keyword arguments of a simcuda rank's ``init_process_group``: those of a cuda rank."""
    global _is_bound_by_harness
    _is_bound_by_harness = True
    used = map(backends.named, backends.names_in(backend).values())
    return {"backend": backend, "device_id": device if backends.NCCL in used else None}


def _hash_tensors(tensors: Sequence[torch.Tensor]) -> int:
    """Hash tensors for TORCH_DISTRIBUTED_DEBUG=DETAIL, as only builds with NCCL can."""
    return zlib.crc32(b"".join(each.cpu().numpy().tobytes() for each in tensors))


def _take_the_name() -> None:
    for owner in (torch._C._distributed_c10d, c10d, dist):
        for name in _CLASSES:
            if name == "ProcessGroupNCCL" or hasattr(owner, name):
                setattr(owner, name, ProcessGroupNCCL)
    vars(c10d).update(_NCCL_AVAILABLE=True, _NCCL_LEGACY_AVAILABLE=True)
    vars(torch._C._distributed_c10d)["_hash_tensors"] = _hash_tensors
    for module in (constants, c10d):
        vars(module)["default_pg_nccl_timeout"] = DEFAULT_TIMEOUT
    # A newer torch looks its backends up by name, and has several NCCLs. All get the first one's
    # maker, which builds whatever class it finds as ProcessGroupNCCL.
    if make := vars(c10d).get("_create_nccl_process_group"):
        register: Any = dist.Backend.register_backend
        for name in _NAMES:
            register(name, make, extended_api=True, devices=["cuda"], _backend_type=_NCCL)
        vars(c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).update(_NAMES)


def _split(
    original: Any,
    parent: dist.ProcessGroup,
    ranks: Sequence[int],
    timeout: datetime.timedelta | None = None,
    opts: Any = None,
    group_name: str | None = None,
    group_desc: str | None = None,
    **rest: Any,
) -> dist.ProcessGroup | None:
    """Split a group with its communicator, where C++ would split only gloo."""
    if communicators.of(parent) is None:
        return original(parent, ranks, timeout, opts, group_name, group_desc, **rest)  # type: ignore[no-any-return]
    source: Any = parent._get_backend(torch.device("cuda"))
    source.splits += 1
    members = list(ranks)
    if parent.rank() not in members:
        return None
    rank, size = members.index(parent.rank()), len(members)
    options = copy.copy(opts or source.options)
    options._timeout, options.split_from = timeout or options._timeout, None
    options.group_name = group_name = group_name or f"{parent.group_name}:split:{members}"
    everyone = c10d._world.pg_group_ranks.get(parent, range(parent.size()))
    options.global_ranks_in_group = [list(everyone)[member] for member in members]
    # Not by the group's name, on which the members may disagree.
    store = unused_part(dist.PrefixStore(f"{members}", source.store), rank, size)
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(_NCCL)
    for device in sorted(rest.get("device_types") or parent._device_types, key=str):
        own_store = dist.PrefixStore(device.type, store)
        if device.type == "cuda":
            backend = ProcessGroupNCCL(own_store, rank, size, options)
            if (bound := source.bound_device_id) is not None:  # so the members' devices differ
                membership = backend.communicator.membership
                membership.device, membership.is_bound = bound, True
            group._register_backend(device, _NCCL, backend)
        else:
            gloo = dist.ProcessGroupGloo(own_store, rank, size, timeout=options._timeout)
            group._register_backend(device, _GLOO, gloo)
    group._set_group_name(group_name)  # type: ignore[arg-type]
    group._set_group_desc(group_desc or f"{parent.group_desc}:split:{source.splits}")
    return group


def _make_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Warn where torch would have only some ranks enter ``ncclCommSplit``."""
    _, _, members, backend = args[:4]
    default = dist.group.WORLD
    is_split = default is not None and default.bound_device_id and communicators.of(default)
    is_left_out = is_split and members and dist.get_rank() not in members
    if is_left_out and "nccl" not in backend and not _is_bound_by_harness:
        warnings.warn_explicit(
            f"this {backend} group of some ranks can hang on GPUs, though it works here. The "
            "default group has a device_id, so the ranks that are left out split its NCCL "
            "communicator, and the members never join them. Leave out device_id.",
            CollectiveWarning,
            *(callers.user_line() or ("<torch>", 0)),
        )
    return original(*args, **kwargs)


def _install_groups() -> None:
    groups.wrap_group_creation(_make_group)
    wrap(dist.ProcessGroup, "split_group")(_split)

    @wrap(dist.ProcessGroup, "_register_backend")
    def register(
        original: Any,
        group: dist.ProcessGroup,
        device: torch.device,
        backend_type: Any,
        backend: Any = None,
    ) -> None:
        original(group, device, backend_type, backend)
        if isinstance(backend, ProcessGroupNCCL):
            communicators.attach(group, backend.communicator, backend)

    @wrap(c10d, "_create_process_group_wrapper")
    def for_debugging(original: Any, wrapped_pg: Any, *args: Any, **kwargs: Any) -> Any:
        """Skip TORCH_DISTRIBUTED_DEBUG=DETAIL's wrapper, which would hide our backend."""
        is_ours = isinstance(wrapped_pg, ProcessGroupNCCL)
        return wrapped_pg if is_ours else original(wrapped_pg, *args, **kwargs)


def install() -> None:
    _take_the_name()
    _install_groups()
    vars(torch.cuda.nccl)["version"] = lambda: VERSION
