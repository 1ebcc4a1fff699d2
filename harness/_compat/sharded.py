"""ShardedTensor, which is private as a whole, and the private parts of DTensor."""

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed._shard.sharding_spec import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    ShardMetadata,
)
from torch.distributed.tensor import DTensor

__all__ = [
    "BOOKKEEPING_MODULES",
    "ChunkShardingSpec",
    "EnumerableShardingSpec",
    "ShardMetadata",
    "ShardedTensor",
    "group_of",
    "local_tensor",
]

# These keep CPU or meta tensors on purpose: rank tables, random state, shape inference.
BOOKKEEPING_MODULES = (
    "torch.distributed.device_mesh",
    "torch.distributed._mesh_layout",
    "torch.distributed.tensor._random",
    "torch.distributed.tensor._sharding_prop",
)


def local_tensor(tensor: Tensor) -> Tensor:
    """A DTensor's own shard, without the autograd of ``to_local``. Any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def group_of(tensor: ShardedTensor) -> ProcessGroup:
    group: ProcessGroup = tensor._process_group
    return group
