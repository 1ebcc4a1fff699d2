"""``torch.cuda.comm``, which moves tensors between the GPUs of one process.

Here a device is only a position: a function returns one value for each of ``devices``, and leaves
them where its inputs are.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.reference import collectives

__all__ = [
    "broadcast",
    "broadcast_coalesced",
    "gather",
    "reduce_add",
    "reduce_add_coalesced",
    "scatter",
]


def broadcast(tensor: Tensor, devices: Sequence[object]) -> list[Tensor]:
    """A copy for each device."""
    return [tensor.clone() for _ in devices]


def broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[object]) -> list[list[Tensor]]:
    """A copy of the list for each device."""
    return [[tensor.clone() for tensor in tensors] for _ in devices]


def reduce_add(inputs: Sequence[Tensor]) -> Tensor:
    """The sum of the devices' tensors."""
    return collectives.all_reduce(inputs)[0]


def reduce_add_coalesced(inputs: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """The sum of the devices' lists, item by item."""
    return collectives.all_reduce_coalesced(inputs)[0]


def scatter(
    tensor: Tensor,
    devices: Sequence[object],
    chunk_sizes: Sequence[int] | None = None,
    dim: int = 0,
) -> list[Tensor]:
    """A chunk for each device. Without sizes, as in ``torch.chunk``, the last ones may get none."""
    if chunk_sizes is None:
        return [chunk.clone() for chunk in tensor.chunk(len(devices), dim)]
    collectives.check_one_per_rank([chunk_sizes], len(devices))
    return [chunk.clone() for chunk in tensor.split_with_sizes(list(chunk_sizes), dim)]


def gather(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The devices' tensors, joined along ``dim``."""
    return torch.cat(list(tensors), dim)
