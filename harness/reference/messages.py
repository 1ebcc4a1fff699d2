"""Point-to-point calls, and the collectives on Python objects."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

from harness.reference.collectives import check_one_per_rank, check_rank

Value = TypeVar("Value")


def send(inputs_by_rank: Sequence[Any], src: int, dst: int) -> list[Tensor | None]:
    """``dst`` gets the tensor of ``src``, and the others nothing."""
    _check_route(src, dst, inputs_by_rank)
    ranks = range(len(inputs_by_rank))
    return [inputs_by_rank[src].clone() if rank == dst else None for rank in ranks]


def batch_isend_irecv(
    inputs_by_rank: Sequence[Sequence[Tensor]], routes: Sequence[tuple[int, int]]
) -> list[list[Tensor]]:
    """Each ``(src, dst)`` route carries the next tensor of ``src`` to the list of ``dst``."""
    unsent = [list(tensors) for tensors in inputs_by_rank]
    received: list[list[Tensor]] = [[] for _ in inputs_by_rank]
    for src, dst in routes:
        _check_route(src, dst, inputs_by_rank)
        if not unsent[src]:
            raise ValueError(f"rank {src} has more routes than tensors.")
        received[dst].append(unsent[src].pop(0).clone())
    if left := [rank for rank, tensors in enumerate(unsent) if tensors]:
        raise ValueError(f"rank {left[0]} has more tensors than routes.")
    return received


def permute_tensor(inputs_by_rank: Sequence[Tensor], src_dst: Sequence[int]) -> list[Tensor]:
    """Rank ``src_dst[r]`` gets the tensor of rank r."""
    if sorted(src_dst) != list(range(len(inputs_by_rank))):
        raise ValueError(f"src_dst={src_dst} must name each of {len(inputs_by_rank)} ranks once.")
    return [inputs_by_rank[src_dst.index(rank)].clone() for rank in range(len(inputs_by_rank))]


def all_gather_object(inputs_by_rank: Sequence[Value]) -> list[list[Value]]:
    """Every rank gets the list of all objects."""
    return [copy.deepcopy(list(inputs_by_rank)) for _ in inputs_by_rank]


def gather_object(inputs_by_rank: Sequence[Value], dst: int = 0) -> list[list[Value] | None]:
    """``dst`` gets the list of all objects, and the others nothing."""
    check_rank("dst", dst, inputs_by_rank)
    gathered = copy.deepcopy(list(inputs_by_rank))
    return [gathered if rank == dst else None for rank in range(len(inputs_by_rank))]


def broadcast_object_list(inputs_by_rank: Sequence[Any], src: int = 0) -> list[list[Any]]:
    """Every rank gets the list of ``src``."""
    check_rank("src", src, inputs_by_rank)
    return [copy.deepcopy(list(inputs_by_rank[src])) for _ in inputs_by_rank]


def scatter_object_list(inputs_by_rank: Sequence[Any], src: int = 0) -> list[list[Any]]:
    """Rank r gets a list that holds item r of the list of ``src``."""
    check_rank("src", src, inputs_by_rank)
    objects = inputs_by_rank[src] or ()
    check_one_per_rank([objects], len(inputs_by_rank))
    return [[copy.deepcopy(each)] for each in objects]


def send_object_list(inputs_by_rank: Sequence[Any], src: int, dst: int) -> list[list[Any] | None]:
    """``dst`` gets the list of ``src``, and the others nothing."""
    _check_route(src, dst, inputs_by_rank)
    sent = copy.deepcopy(list(inputs_by_rank[src]))
    return [sent if rank == dst else None for rank in range(len(inputs_by_rank))]


def _check_route(src: int, dst: int, inputs_by_rank: Sequence[object]) -> None:
    check_rank("src", src, inputs_by_rank)
    check_rank("dst", dst, inputs_by_rank)
