"""Process groups in a rank: making the default one, and undoing the ones a test made."""

import contextlib
import datetime
import gc
import os
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import constants, device_mesh

from harness import backends, devices
from harness._compat import dynamo
from harness._compat import groups as torch_groups
from harness._compat.autograd import unobserved
from harness._util.patching import wrap
from harness.collectives.in_rank.timeouts import NEVER

_UNUSED_TAG = 0x7FFFFF01
_MOST_HELD = 64  # each has threads and a socket to every peer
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
    """Make the default group.

    ``arguments`` are the kind of device's, with the backend among them.
    """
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
    torch_groups.wrap_default_timeout(lambda original, *_, **__: NEVER)

    @torch_groups.wrap_group_creation
    def with_options(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Lift the default timeout in the options too.

        torch overwrites the timeout in a backend's options, and warns if that changes it.
        """
        __tracebackhide__ = True
        options = kwargs.get("backend_options")
        is_default = (torch_groups.timeout_in(options) or NEVER) in defaults
        if is_default and kwargs.get("timeout") == NEVER:
            torch_groups.set_timeout_in(options, NEVER)
        return original(*args, **kwargs)

    def for_a_mesh(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Drop a default timeout.

        A mesh passes on the timeout in its options, whether or not the user has set it.
        """
        __tracebackhide__ = True
        if kwargs.get("timeout") in defaults:
            kwargs["timeout"] = None
        return original(*args, **kwargs)

    for name in ("new_group", "split_group"):
        wrap(device_mesh, name)(for_a_mesh)


def calls_made() -> dict[str, int]:
    counts = {
        torch_groups.name_of(each): torch_groups.calls_made(each) for each in torch_groups.alive()
    }
    return {name: count for name, count in counts.items() if count is not None}


def has_reusable_name(group: dist.ProcessGroup) -> bool:
    """Whether a later group could get this one's name.

    A name hashed from the ranks comes up again, and then finds stale addresses in the store.
    """
    own = torch_groups.backends_of(group)
    is_safe = own and all(getattr(each, "uses_fresh_keys", False) for each in own)  # simcuda's do
    return not (torch_groups.name_of(group).isdigit() or is_safe)


def retire(groups: Iterable[dist.ProcessGroup]) -> None:
    """Keep groups until the next test or example starts, since a slower peer may still use them."""
    _retired.extend(groups)


def destroy_retired() -> None:
    """Destroy the retired groups, but for those still held, as in a library's cache."""
    if not _retired:
        return
    alive = set(torch_groups.alive())
    _retired[:] = [group for group in _retired if group in alive]
    del alive
    if any(map(_is_held, range(len(_retired)))):
        gc.collect()  # meshes and wrapped models refer to themselves
    for index in reversed([index for index in range(len(_retired)) if not _is_held(index)]):
        with unobserved():  # so that it waits for no call that an earlier test has left
            dist.destroy_process_group(_retired.pop(index))


def has_too_many_held() -> bool:
    return len(_retired) > _MOST_HELD


def _is_held(index: int) -> bool:
    ours = 2  # in the list, and as the argument
    return sys.getrefcount(_retired[index]) > ours + torch_groups.references_by_torch(
        _retired[index]
    )


def forget_meshes() -> None:
    """Clear DTensor's and Dynamo's caches.

    Equal meshes share cache entries whatever their groups, so the caches go with the groups.
    """
    torch_groups.clear_dtensor_caches()
    if dynamo.has_compiled():
        torch.compiler.reset()


def hang_up() -> None:
    """Close this rank's gloo connections, so that the peers blocked on it raise.

    gloo has no abort, but it closes all of a group's connections when one wait times out.
    """
    for group in torch_groups.alive():
        for backend in torch_groups.backends_of(group) if group.size() > 1 else ():
            with contextlib.suppress(Exception):
                if devices.current().traits(backend.name()).can_hang_up:
                    _time_out(group, backend)


def _time_out(group: dist.ProcessGroup, backend: Any) -> None:
    scratch = torch.empty(1, device="cpu")
    for peer in range(group.size()):  # a receive from a peer that has left fails without closing
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                backend.recv([scratch], peer, _UNUSED_TAG).wait(datetime.timedelta(milliseconds=1))
