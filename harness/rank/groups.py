"""Process groups in a rank: making the default one, and undoing the ones a test made.

This is the one module that reads torch's private bookkeeping of groups and DTensor's caches.
"""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

# The driver enforces the user's timeout. torch's own must not fire first.
NEVER = datetime.timedelta(days=7)
_UNUSED_TAG = 0x7FFFFF01
_retired: list[dist.ProcessGroup] = []


def open_store(listener: int | None) -> dist.Store:
    """Join the pool's store. The rank that was given the listening socket hosts it."""
    return dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=listener is not None,
        timeout=NEVER,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def init_default(
    backend: str, store: dist.Store, rank: int, size: int, device: torch.device
) -> None:
    if device.type == "sim":
        from harness.sim.distributed import backend_for

        backend = backend_for(backend)
    names = {part.rpartition(":")[2] for part in backend.split(",")}
    for name in names:
        if not dist.is_backend_available(name):
            usable = [n for n in dist.Backend.backend_list if dist.is_backend_available(n)]
            raise ValueError(
                f"this torch has no backend {name!r}. It has {', '.join(usable)}. For a third "
                "party's backend, preload the module that registers it."
            )
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("harness", store),
        rank=rank,
        world_size=size,
        timeout=NEVER,
        device_id=device if device.type == "cuda" and "nccl" in backend else None,
    )


def alive() -> list[dist.ProcessGroup]:
    """This rank's groups, oldest first."""
    return list(c10d._world.pg_map)


def made_so_far() -> int:
    """torch names a group after this count, so the ranks must agree on it."""
    return c10d._world.group_count


def calls_made() -> dict[str, int]:
    counts: dict[str, int] = {}
    for group in alive():
        with contextlib.suppress(RuntimeError):  # not every backend counts
            counts[group.group_name] = cast(Any, group)._get_sequence_number_for_group()
    return counts


def has_reusable_name(group: dist.ProcessGroup) -> bool:
    """A name hashed from the ranks comes up again, and then finds stale addresses in the store."""
    return not group.group_name.isdigit()


def retire(groups: Iterable[dist.ProcessGroup]) -> None:
    """A slower peer may still use these, so they stay until the next test or example starts."""
    _retired.extend(groups)


def destroy_retired() -> None:
    while _retired:
        if (group := _retired.pop(0)) in c10d._world.pg_map:
            dist.destroy_process_group(group)


def forget_meshes() -> None:
    """Equal meshes share cache entries whatever their groups, so the caches go with the groups."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import _collective_utils, _redistribute, debug

        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()
        _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames is not None and frames.FRAME_COUNTER:
        torch.compiler.reset()


def forget_dtensor_seed() -> None:
    if random_state := sys.modules.get("torch.distributed.tensor._random"):
        vars(random_state)["_rng_tracker"] = None


def hang_up() -> None:
    """Close this rank's gloo connections, so that the peers blocked on it raise.

    gloo has no abort, but it closes all of a group's connections when one wait times out.
    """
    for group in alive():
        for device in group._device_types if group.size() > 1 else ():
            with contextlib.suppress(Exception):
                if (backend := group._get_backend(device)).name() == "gloo":
                    _time_out(group, backend)
                    break


def _time_out(group: dist.ProcessGroup, backend: Any) -> None:
    scratch = torch.empty(1, device="cpu")
    for peer in range(group.size()):  # a receive from a peer that has left fails without closing
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                backend.recv([scratch], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
