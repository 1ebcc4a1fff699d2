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
from torch.distributed import constants, device_mesh
from torch.distributed import distributed_c10d as c10d

from harness import backends
from harness._util.patching import wrap
from harness.collectives.in_rank.timeouts import NEVER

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


def init_default(arguments: dict[str, Any], store: dist.Store, rank: int, size: int) -> None:
    """``arguments`` are the kind of device's, with the backend among them."""
    names = backends.names_in(arguments["backend"]).values()
    for name in names:
        if not dist.is_backend_available(name):
            usable = [n for n in dist.Backend.backend_list if dist.is_backend_available(n)]
            raise ValueError(
                f"this torch has no backend {name!r}. It has {', '.join(usable)}. For a third "
                "party's backend, preload the module that registers it."
            )
    dist.init_process_group(
        store=dist.PrefixStore("harness", store),
        rank=rank,
        world_size=size,
        timeout=NEVER,
        **arguments,
    )


def lift_default_timeouts() -> None:
    """Let groups outwait a debugger, unless the user gives a timeout. NCCL's is 10 minutes."""
    defaults = (constants.default_pg_timeout, constants.default_pg_nccl_timeout)
    wrap(c10d, "_get_default_timeout")(lambda original, *_, **__: NEVER)

    @wrap(c10d, "_new_process_group_helper")
    def with_options(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """torch overwrites the timeout in a backend's options, and warns if that changes it."""
        __tracebackhide__ = True
        options = kwargs.get("backend_options")
        is_default = getattr(options, "_timeout", NEVER) in defaults
        if options is not None and is_default and kwargs.get("timeout") == NEVER:
            options._timeout = NEVER
        return original(*args, **kwargs)

    def for_a_mesh(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A mesh passes on the timeout in its options, whether or not the user has set it."""
        __tracebackhide__ = True
        if kwargs.get("timeout") in defaults:
            kwargs["timeout"] = None
        return original(*args, **kwargs)

    for name in ("new_group", "split_group"):
        wrap(device_mesh, name)(for_a_mesh)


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
                if backends.named((backend := group._get_backend(device)).name()).can_hang_up:
                    _time_out(group, backend)
                    break


def _time_out(group: dist.ProcessGroup, backend: Any) -> None:
    scratch = torch.empty(1, device="cpu")
    for peer in range(group.size()):  # a receive from a peer that has left fails without closing
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                backend.recv([scratch], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
