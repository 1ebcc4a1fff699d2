"""Do the ranks hold different values, where they must?"""

import hashlib

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from harness import stand_ins
from harness._compat.sharded import ShardedTensor, local_tensor
from harness._util.text import name_ranks, ranks_by_value
from harness.checks.pieces import readable
from harness.checks.values import from_every_rank

__tracebackhide__ = True

_ADVICE = (
    "If these are random, the ranks drew them under one seed: give each rank a generator of its "
    "own. If they are data, give each rank its own part, as a DistributedSampler does. If these "
    "ranks are replicas by design, pass the group whose members must differ."
)


def assert_distinct(tensor: Tensor, group: dist.ProcessGroup | DeviceMesh | None = None) -> None:
    """Fail if two ranks hold the same values in ``tensor``, and say which ranks do.

    It is for shards, dropout masks and data that must differ. All ranks must call it, or all
    members of ``group``, which may be a mesh of one dimension. A DTensor or a ShardedTensor stands
    for this rank's shard, and an empty shard is left out. One differing element is enough to pass.
    """
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError("pass one dimension of the mesh, as in mesh['tp'].")
        group = group.get_group()
    if not (group is None or isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"group must be a process group that this rank is in, or a mesh, not {group!r}."
        )
    # Gather first: a rank that raised alone would leave its peers waiting.
    is_readable = isinstance(tensor, ShardedTensor) or (
        isinstance(tensor, Tensor) and not tensor.is_meta
    )
    own = (_digest(tensor), "") if is_readable else ("", _describe(tensor))
    answers = from_every_rank(own, group)
    ranks = range(len(answers)) if group is None else dist.get_process_group_ranks(group)
    by_rank = dict(zip(ranks, answers, strict=True))
    for rank, (_, instead) in by_rank.items():
        if instead:
            raise TypeError(f"assert_distinct takes a tensor, and rank {rank} passed {instead}.")
    digests = {rank: digest for rank, (digest, _) in by_rank.items() if digest}
    if not digests:
        raise AssertionError("assert_distinct got only empty tensors, so it compared nothing.")
    lines = [
        f"  {name_ranks(same)} are identical"
        for same in ranks_by_value(digests).values()
        if len(same) > 1
    ]
    if lines:
        raise AssertionError("\n".join(["ranks hold the same values:", *lines, _ADVICE]))


def _describe(value: object) -> str:
    return "one on the meta device" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _digest(tensor: Tensor) -> str:
    """Hash this rank's values, whatever their dtype and layout. Empty if there are none."""
    if isinstance(tensor, ShardedTensor):
        shards = [shard.tensor for shard in tensor.local_shards()]
    else:
        shards = [local_tensor(tensor)]
    digest = hashlib.sha256()
    stand_ins.refuse("assert_distinct", *shards)
    for shard in shards:
        values = readable(shard).to_dense().cpu().resolve_conj()
        values = values.dequantize() if values.is_quantized else values
        values = torch.view_as_real(values) if values.is_complex() else values
        for part in values.reshape(-1).split(1 << 20):
            # Adding 0 makes -0.0 into 0.0, and NaN has many bit patterns.
            wide = part.double() + 0.0
            digest.update(wide.masked_fill_(wide.isnan(), torch.nan).numpy())
            if part.dtype is torch.int64 and wide.abs().gt(2**53).any():  # too large for float64
                digest.update(part.contiguous().numpy())
    return digest.hexdigest() if any(shard.numel() for shard in shards) else ""
