"""Groups of which only some members run, as under ``harness-sim --world-size``.

A group keeps its true rank and size, but its gloo backend joins only the members that were started.
"""

import dataclasses
import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from harness._compat import groups
from harness._util.callers import where
from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness._util.text import name_ranks
from harness.errors import HarnessError
from harness.sim.machine import CPU
from harness.sim.memory import values
from harness.sim.nccl import transfers
from harness.sim.nccl.operations import Operation

_LONGEST_HEADER = 256  # integers. DeepSpeed's pipeline sends its shapes in that many.


@dataclasses.dataclass
class _World:
    size: int = 0
    started: frozenset[int] = frozenset()  # empty unless some ranks are absent
    wanted: set[int] = dataclasses.field(default_factory=set)  # absent ranks that were needed


class _Making(threading.local):
    ranks: Sequence[int] | None = None  # of the group whose backends are being made


world = _World()
_making = _Making()


class Members:
    """A group's global ranks. Its other numbers are group ranks."""

    def __init__(self, ranks: Sequence[int], rank: int) -> None:
        self.ranks, self.rank = ranks, rank
        self.present = [member for member, each in enumerate(ranks) if each in world.started]
        self.is_whole = len(ranks) in (1, len(self.present))

    @functools.cached_property
    def stand_ins(self) -> list[int]:
        """For each member, the nearest one that runs."""
        members = range(len(self.ranks))
        return [min(self.present, key=lambda each: abs(each - member)) for member in members]


_by_group = weakref.WeakKeyDictionary[dist.ProcessGroup, Members | None]()


def of(group: dist.ProcessGroup) -> Members | None:
    """Find a group's members. None unless some of them are absent."""
    if not world.started:
        return None
    if group not in _by_group:
        gloo = [b for b in groups.backends_of(group) if isinstance(b, dist.ProcessGroupGloo)]
        ranks = groups.ranks_of(group) or (gloo and gloo[0].options.global_ranks_in_group)
        members = Members(ranks or range(group.size()), group.rank())
        _by_group[group] = members if gloo and not members.is_whole else None
    return _by_group[group]


def source_of(call: Operation) -> int | None:
    """The group rank that all of a call's results come from, if there is just one."""
    if call.name in ("broadcast_", "scatter_"):
        return int(call.get("root_rank"))
    return call.peer if call.name == "recv_" else None


def route(call: Operation, redispatch: Callable[..., Any]) -> Callable[..., Any]:
    """Check a call, and return what hands it to gloo, which numbers only the members that run."""
    if (members := of(call.group)) is None:
        return redispatch
    _check(call, members)
    if call.peer not in range(len(members.ranks)):
        return redispatch
    if call.peer not in members.present:
        return lambda *_: transfers.finished().boxed()
    peer = members.present.index(call.peer)
    return lambda keys, tensors, group, _, tag: redispatch(keys, tensors, group, peer, tag)


def _check(call: Operation, members: Members) -> None:
    """Refuse a call that needs what only an absent rank knows, and no stand-in can replace."""
    if call.name == "recv_any_source_":
        _refuse("a message from any rank", members.ranks)
    source = source_of(call)
    if source is None or source in members.present or source not in range(len(members.ranks)):
        return
    if checks_replicas(call) or not any(map(_may_be_shape, call.outputs)):
        return
    # A stage's neighbour needs its own neighbour's shapes in turn.
    stride = math.gcd(source - members.rank, len(members.ranks))
    stages, sender = members.ranks[source % stride :: stride], members.ranks[source]
    what = f"integers from rank {sender}, which may be a shape or the size of an object"
    _refuse(what, stages if call.is_message else [sender])


def checks_replicas(call: Operation) -> bool:
    """Whether it may be DDP's, which broadcasts from C++ what every replica already has."""
    return call.name == "broadcast_" and call.is_async


def _may_be_shape(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and 0 < tensor.numel() <= _LONGEST_HEADER


def _refuse(what: str, needed: Collection[int]) -> NoReturn:
    world.wanted.update(missing := set(needed) - world.started)
    raise HarnessError(
        f"rank {os.environ.get('RANK')} needs {what}, but only {name_ranks(world.started)} of "
        f"{world.size} ran. Add {name_ranks(missing)} to --ranks. Called at {where()}."
    )


# Making groups


def _among(ranks: Sequence[int], make: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    _making.ranks = ranks
    try:
        return make(*args, **kwargs)
    finally:
        _making.ranks = None


def _keep_true_size(group: object, size: int) -> None:
    """A newer torch takes a group's rank and size from its default backend, if it has one."""
    if isinstance(group, dist.ProcessGroup) and group.size() != size:
        group._set_default_backend(dist.ProcessGroup.BackendType.UNDEFINED)


def _make_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    size, rank, ranks, backend = args[:4]
    is_ours = size == world.size and rank in world.started
    if not (ranks or is_ours or size == 1 or backend == "fake"):
        raise HarnessError(
            f"init_process_group got rank {rank} of {size}, but harness-sim has started "
            f"{name_ranks(world.started)} of {world.size}. Let it read RANK and WORLD_SIZE, and "
            "start no ranks in the script."
        )
    made = _among([*map(int, ranks)] or range(size), original, *args, **kwargs)
    _keep_true_size(made[0], size)
    return made


def _split(original: Any, parent: dist.ProcessGroup, ranks: Any, /, *args: Any, **kw: Any) -> Any:
    __tracebackhide__ = True
    everyone = groups.ranks_of(parent) or range(parent.size())
    group = _among([everyone[each] for each in ranks], original, parent, ranks, *args, **kw)
    _keep_true_size(group, len(ranks))
    return group


def _make_gloo(
    original: Any, gloo: Any, store: dist.Store, rank: int, size: int, *args: Any, **kwargs: Any
) -> None:
    if (ranks := _making.ranks) is None and size not in (1, world.size):
        raise HarnessError(
            f"a group of {size} was made by hand, so it is not known which of its members run "
            f"under --world-size. Use new_group. Made at {where()}."
        )
    members = Members(ranks or range(size), rank)
    if members.is_whole:
        original(gloo, store, rank, size, *args, **kwargs)
    else:
        original(gloo, store, members.present.index(rank), len(members.present), *args, **kwargs)


def _let_static_stages_run(module: Any) -> None:
    """torch's stages vote on whether all know their shapes. Absent ones are taken to."""

    def members_of(stage: Any) -> Members | None:
        return of(stage.group or dist.distributed_c10d._get_default_group())

    def vote(original: Any, stage: Any, has_backward: bool, **kwargs: Any) -> Any:
        if (members := members_of(stage)) is None:
            return original(stage, has_backward, **kwargs)
        if module.InferenceMode.needs_dynamic(stage._user_meta, has_backward):
            _refuse("shapes from the other pipeline stages", members.ranks)
        return torch.ones(1, dtype=torch.int32, device=stage.device)

    def result(original: Any, stage: Any, received_result: Any = None) -> Any:
        is_whole = members_of(stage) is None
        return original(stage, received_result) if is_whole else received_result

    if hasattr(module.PipelineStage, "_warmup_forward_vote"):  # it depends on the version of torch
        wrap(module.PipelineStage, "_warmup_forward_vote")(vote)
        wrap(module.PipelineStage, "_warmup_backward_result")(result)


def _skip_handshakes(schedules: Any) -> None:
    """A newer torch connects its stages by sending integers, which would pass for shapes."""

    def connect(original: Any, group: dist.ProcessGroup, /, *args: Any) -> None:
        if of(group) is None:
            original(group, *args)

    if hasattr(schedules, "_preconnect_shared_p2p_edges"):
        wrap(schedules, "_preconnect_shared_p2p_edges")(connect)


def _save_only_own_shards(planner: Any) -> None:
    """A distributed checkpoint lacks the absent ranks' shards, so it loads only in this mode."""

    @wrap(planner, "dedup_save_plans")
    def leave_out_absent(original: Any, plans: list[Any], *args: Any, **kwargs: Any) -> Any:
        if len(plans) == world.size:  # or a rank's items could be left to its absent copies
            plans = [
                plan if rank in world.started else dataclasses.replace(plan, items=[])
                for rank, plan in enumerate(plans)
            ]
        return original(plans, *args, **kwargs)

    @wrap(planner, "_validate_global_plan")
    def validate(original: Any, plans: list[Any], metadata: Any) -> Any:
        values.spoil(mark := torch.zeros(1, device=CPU))  # whose pickle does not open elsewhere
        for each in metadata.state_dict_metadata.values():
            vars(each)["lacks_ranks"] = mark
        return original(plans[:1], metadata)  # of one plan, it does not ask that all is covered


def install(size: int, started: Collection[int], folder: str) -> None:
    """From now on, only those ranks of the world run. They meet in ``folder``."""
    world.size, world.started = size, frozenset(started)

    # A TCPStore would need rank 0 for its host, and wait for all others.
    @wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store")
    def in_a_file(_: Any, host: str, port: int, *args: Any, **kwargs: Any) -> dist.Store:
        return dist.FileStore(os.path.join(folder, f"store-{port}"), -1)

    if len(started) == size:
        world.started = frozenset()
        return
    groups.wrap_group_creation(_make_group)
    wrap(dist.ProcessGroup, "split_group")(_split)
    wrap(dist.ProcessGroupGloo, "__init__")(_make_gloo)
    wrap(dist.distributed_c10d, "_is_barrier_after_init")(lambda _: 0)  # gloo's making is one
    once_imported("torch.distributed.pipelining.stage", _let_static_stages_run)
    once_imported("torch.distributed.pipelining.schedules", _skip_handshakes)
    once_imported("torch.distributed.checkpoint.default_planner", _save_only_own_shards)
