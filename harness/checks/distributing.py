"""Making a DTensor with any placements from a full tensor, with no communication."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement

from harness.checks.pieces import region_of


def distribute(full: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    local = full = full.detach().contiguous()
    for placement, count, index in zip(placements, mesh.shape, coordinate, strict=True):
        if isinstance(placement, Partial) and count > 1:
            local = _partial_term(local, placement.reduce_op, count, index)
    local = local[region_of(full.shape, placements, mesh.shape, coordinate)]
    local = local.clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(local, mesh, placements, shape=full.shape, stride=full.stride())


def _partial_term(total: Tensor, op: str, count: int, index: int) -> Tensor:
    """One of ``count`` terms that reduce to ``total`` exactly, in any order.

    The terms differ from it in size and sign, or an op that is not linear would pass.
    """
    turn = ((torch.arange(total.numel(), device=total.device) + index) % count).view(total.shape)
    if op in ("min", "max"):
        worse = total.abs() + 1
        return total.where((turn == 0) | ~total.isfinite(), worse if op == "min" else -worse)
    if op == "sum":
        weights, neutral = [2, -1] if count == 2 else [1, 1, -1, *[0] * (count - 3)], turn == 0
    elif op == "avg":
        weights, neutral = [2, 0, *[1] * (count - 2)], turn >= 0
    else:
        raise ValueError(f"Partial({op!r}) is not one of sum, avg, min and max.")
    scaled = total * torch.tensor(weights, device=total.device)[turn].to(total.dtype)
    return scaled.where((total * 2).isfinite(), total.where(neutral, 0))
