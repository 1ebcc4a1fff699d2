"""Is a sharded tensor laid out as it declares?"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from harness._compat.sharded import ShardedTensor
from harness._util.text import each_side, name_ranks
from harness.checks.pieces import BadSharding, assemble, box, pieces_of
from harness.checks.placement import resolve_device
from harness.checks.values import from_every_rank


def assert_well_sharded(tensor: ShardedTensor | DTensor) -> None:
    """Fail unless the shards tile ``tensor`` exactly, and each is where its placement says.

    All ranks must call it. They must agree on the layout, and a DTensor's replicas on their values.
    """
    __tracebackhide__ = True
    if not isinstance(tensor, ShardedTensor | DTensor):
        raise TypeError(f"expected a ShardedTensor or a DTensor, not {type(tensor).__name__}.")
    own, mesh_ranks = [], None
    if isinstance(tensor, DTensor):
        layout = f"{tuple(tensor.shape)} as {tensor.placements}"
        mesh_ranks = tensor.device_mesh.mesh.tolist()  # each copy of a submesh has its own tensor
    else:
        layout, own = _layout(tensor), list(_misplaced(tensor))
    everyone = from_every_rank((mesh_ranks, layout, own, pieces_of(tensor)))
    ranks = [rank for rank, each in enumerate(everyone) if each[0] == mesh_ranks]
    _, layouts, misplaced, held = zip(*(everyone[rank] for rank in ranks), strict=True)
    problems = [problem for each in misplaced for problem in each]
    pieces = [piece for each in held for piece in each]
    if len(set(layouts)) > 1:
        sides = each_side(dict(zip(ranks, layouts, strict=True)))
        problems.append(f"the ranks disagree on its layout:\n{sides}")
    elif pieces and not problems:
        try:
            whole = assemble(pieces)
        except BadSharding as error:
            problems.append(str(error))
        else:
            if mesh_ranks is None and sum(p.values.numel() for p in pieces) > whole.value.numel():
                problems.append("its shards overlap")
            elif whole.differing_replicas:
                problems.append(
                    f"the replica on {name_ranks(whole.differing_replicas)} differs from the first"
                )
    elif not problems and torch.Size(tensor.size()).numel():
        problems.append("no rank holds a shard")
    if problems:
        raise AssertionError(
            "the tensor is not sharded as it declares:\n  " + "\n  ".join(problems)
        )


def _layout(tensor: ShardedTensor) -> str:
    shards = tensor.metadata().shards_metadata
    listed = sorted(f"{s.shard_sizes} at {s.shard_offsets} on {s.placement}" for s in shards)
    return f"{tuple(tensor.size())} in {', '.join(listed)}"


def _misplaced(tensor: ShardedTensor) -> Iterator[str]:
    rank = dist.get_rank()
    declared: list[Any] = tensor.metadata().shards_metadata
    local = tensor.local_shards()
    for each in declared:
        if each.placement.rank() == rank and box(each) not in [box(s.metadata) for s in local]:
            yield f"the shard at {each.shard_offsets} is missing from {each.placement}"
    for shard in local:
        place: Any = shard.metadata.placement
        label = f"the shard at {shard.metadata.shard_offsets}"
        if shard.metadata not in declared:
            yield f"rank {rank} holds {label}, which the tensor's metadata does not list that way"
        elif place.rank() != rank or shard.tensor.device != resolve_device(place.device()):
            yield f"{label} is on rank:{rank}/{shard.tensor.device}, but declared on {place}"
