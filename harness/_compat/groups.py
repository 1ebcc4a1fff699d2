"""torch's private bookkeeping of process groups, and the private parts of groups and works."""

import contextlib
import datetime
import inspect
import sys
from collections.abc import Callable, Container
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from harness._util.patching import wrap

Wrapper = Callable[..., Any]  # gets the original first

NEW_GROUP_SIGNATURE = inspect.signature(c10d._new_group_with_tag)
Future = torch._C.Future
work_from_future = vars(torch._C._distributed_c10d)["_create_work_from_future"]


def alive() -> list[dist.ProcessGroup]:
    """This rank's groups, oldest first."""
    return list(c10d._world.pg_map)


def name_of(group: dist.ProcessGroup) -> str:
    """Return the group's name, even for a third party's in Python, where ``group_name`` raises."""
    return c10d._world.pg_names.get(group) or group.group_name


def made_so_far() -> int:
    """Count the groups made so far. torch names the next after that, so ranks must agree on it."""
    return c10d._world.group_count


def ranks_of(group: dist.ProcessGroup) -> tuple[int, ...] | None:
    """Return the group's global ranks, or None if it was made by hand or has been destroyed."""
    ranks = c10d._world.pg_group_ranks.get(group)
    # torch keeps what new_group was given, which may be NumPy's integers or tensors.
    return None if ranks is None else tuple(map(int, ranks))


def is_fake(group: dist.ProcessGroup) -> bool:
    """Whether the group has torch's fake backend, whose calls cannot disagree or hang."""
    return bool(c10d._world.pg_map[group][0] == "fake")


def has_open_batch() -> bool:
    return bool(c10d._world.pg_coalesce_state)


def references_by_torch(group: dist.ProcessGroup) -> int:
    """Count the references to the group in torch's own tables."""
    world = c10d._world
    tables: tuple[Container[dist.ProcessGroup], ...] = (
        *(world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config),
        *(world.pg_to_tag, *world.tags_to_pg.values()),
        getattr(world, "_pg_flight_recorder_hooks", ()),  # it depends on the version of torch
    )
    return sum(group in table for table in tables)


def backend_for(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Return the group's backend for that device, or None. Each has a class of its own."""
    with contextlib.suppress(RuntimeError):
        return group._get_backend(device)
    return None


def backend_spec(group: dist.ProcessGroup) -> str:
    """Return the group's backends, as in ``"cpu:gloo,cuda:nccl"``.

    It is empty for a group that was made by hand.
    """
    return c10d._world.pg_backend_config.get(group, "")


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    return list(filter(None, (backend_for(group, device) for device in group._device_types)))


def calls_made(group: dist.ProcessGroup) -> int | None:
    with contextlib.suppress(RuntimeError):  # not every backend counts
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return None


def timeout_in(options: object) -> datetime.timedelta | None:
    """Return the timeout in a backend's options, or None if they have none."""
    return getattr(options, "_timeout", None)


def set_timeout_in(options: Any, timeout: datetime.timedelta) -> None:
    options._timeout = timeout


def source_of(work: dist.Work) -> int:
    """The group rank that a finished recv from any source was answered by."""
    return work._source_rank()


def wrap_new_group(wrapper: Wrapper) -> None:
    """Wrap the function that every way to ``new_group`` reaches.

    Its arguments are ``NEW_GROUP_SIGNATURE``'s.
    """
    wrap(c10d, "_new_group_with_tag")(wrapper)


def wrap_group_creation(wrapper: Wrapper) -> None:
    """Wrap the function in which a member makes a group and its backends, the default one too."""
    wrap(c10d, "_new_process_group_helper")(wrapper)


def wrap_default_group_changes(wrapper: Wrapper) -> None:
    """Wrap the function that sets the default group.

    It gets the new group, or None once that has been destroyed or aborted.
    """
    wrap(c10d, "_update_default_pg")(wrapper)


def wrap_default_timeout(wrapper: Wrapper) -> None:
    wrap(c10d, "_get_default_timeout")(wrapper)


def wrap_timeout_changes(wrapper: Wrapper) -> None:
    for owner, name in ((c10d, "_set_pg_timeout"), (dist.ProcessGroup, "set_timeout")):
        if hasattr(owner, name):  # it depends on the version of torch
            wrap(owner, name)(wrapper)


def wrap_batches(start: Wrapper, end: Wrapper) -> None:
    """Wrap the start and the end of coalesced calls, as of ``batch_isend_irecv``."""
    wrap(dist.ProcessGroup, "_start_coalescing")(start)
    wrap(dist.ProcessGroup, "_end_coalescing")(end)


def set_breakpoint_debugger(make: Callable[[], object]) -> None:
    """Choose the pdb that ``dist.breakpoint`` opens."""
    vars(dist)["_make_distributed_pdb"] = make


def clear_dtensor_caches() -> None:
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import _collective_utils, _redistribute, debug

        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()
        _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()


def forget_dtensor_seed() -> None:
    if random_state := sys.modules.get("torch.distributed.tensor._random"):
        vars(random_state)["_rng_tracker"] = None
