"""The collectives of ``torch.distributed`` on tensors."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

Op = ReduceOp | ReduceOp.RedOpType | str


class Unspecified(enum.Enum):
    """The type of ``UNSPECIFIED``, which marks an output that the API leaves to the backend."""

    UNSPECIFIED = enum.auto()


UNSPECIFIED = Unspecified.UNSPECIFIED

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "premul_sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def all_reduce(inputs_by_rank: Sequence[Tensor], op: Op = "sum") -> list[Tensor]:
    """Every rank gets the reduction. ``op`` is a ``ReduceOp`` or its name."""
    total = _reduce(inputs_by_rank, op)
    return [total.clone() for _ in inputs_by_rank]


def all_reduce_coalesced(
    inputs_by_rank: Sequence[Sequence[Tensor]], op: Op = "sum"
) -> list[list[Tensor]]:
    """``all_reduce`` of each of several tensors."""
    return _each(all_reduce, inputs_by_rank, op)


def reduce(
    inputs_by_rank: Sequence[Tensor], dst: int = 0, op: Op = "sum"
) -> list[Tensor | Unspecified]:
    """``dst`` gets the reduction. gloo uses the other ranks' buffers as scratch; NCCL does not."""
    check_rank("dst", dst, inputs_by_rank)
    total = _reduce(inputs_by_rank, op)
    return [total if rank == dst else UNSPECIFIED for rank in range(len(inputs_by_rank))]


def broadcast(inputs_by_rank: Sequence[Tensor], src: int = 0) -> list[Tensor]:
    """Every rank gets the tensor of ``src``."""
    check_rank("src", src, inputs_by_rank)
    return [inputs_by_rank[src].clone() for _ in inputs_by_rank]


def all_gather(inputs_by_rank: Sequence[Tensor]) -> list[list[Tensor]]:
    """Every rank gets the list of all inputs."""
    return [[tensor.clone() for tensor in inputs_by_rank] for _ in inputs_by_rank]


def all_gather_coalesced(inputs_by_rank: Sequence[Sequence[Tensor]]) -> list[list[list[Tensor]]]:
    """Every rank gets every rank's list."""
    return [[[t.clone() for t in tensors] for tensors in inputs_by_rank] for _ in inputs_by_rank]


def all_gather_into_tensor(inputs_by_rank: Sequence[Tensor], *, dim: int = 0) -> list[Tensor]:
    """Every rank gets the inputs joined along ``dim``. A stacked output is a view of dim 0's."""
    _check_alike(inputs_by_rank)
    pieces = [torch.atleast_1d(each) for each in inputs_by_rank]
    return [torch.cat(pieces, dim) for _ in inputs_by_rank]


def all_gather_into_tensor_coalesced(
    inputs_by_rank: Sequence[Sequence[Tensor]],
) -> list[list[Tensor]]:
    """``all_gather_into_tensor`` of each of several tensors."""
    return _each(all_gather_into_tensor, inputs_by_rank)


def gather(inputs_by_rank: Sequence[Tensor], dst: int = 0) -> list[list[Tensor] | None]:
    """``dst`` gets the list of all inputs, and the others nothing."""
    check_rank("dst", dst, inputs_by_rank)
    gathered = [tensor.clone() for tensor in inputs_by_rank]
    return [gathered if rank == dst else None for rank in range(len(inputs_by_rank))]


def gather_into_tensor(inputs_by_rank: Sequence[Tensor], dst: int = 0) -> list[Tensor | None]:
    """``dst`` gets the inputs joined along dim 0, and the others nothing."""
    check_rank("dst", dst, inputs_by_rank)
    joined = all_gather_into_tensor(inputs_by_rank)
    return [tensor if rank == dst else None for rank, tensor in enumerate(joined)]


def scatter(inputs_by_rank: Sequence[Sequence[Tensor] | None], src: int = 0) -> list[Tensor]:
    """Rank r gets item r of the list of ``src``. The other ranks' inputs may be None."""
    check_rank("src", src, inputs_by_rank)
    pieces = inputs_by_rank[src] or ()
    check_one_per_rank([pieces], len(inputs_by_rank))
    return [piece.clone() for piece in pieces]


def reduce_scatter(inputs_by_rank: Sequence[Sequence[Tensor]], op: Op = "sum") -> list[Tensor]:
    """Rank r gets the reduction of item r of every rank's list."""
    return [_reduce(pieces, op) for pieces in all_to_all(inputs_by_rank)]


def reduce_scatter_tensor(
    inputs_by_rank: Sequence[Tensor], op: Op = "sum", *, dim: int = 0
) -> list[Tensor]:
    """Rank r gets part r, along ``dim``, of the reduction."""
    parts = _split(_reduce(inputs_by_rank, op), None, len(inputs_by_rank), dim)
    return [part.clone() for part in parts]


def reduce_scatter_tensor_coalesced(
    inputs_by_rank: Sequence[Sequence[Tensor]], op: Op = "sum"
) -> list[list[Tensor]]:
    """``reduce_scatter_tensor`` of each of several tensors."""
    return _each(reduce_scatter_tensor, inputs_by_rank, op)


def all_to_all(inputs_by_rank: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """Rank r gets item r of every rank's list."""
    size = len(inputs_by_rank)
    check_one_per_rank(inputs_by_rank, size)
    return [[pieces[rank].clone() for pieces in inputs_by_rank] for rank in range(size)]


def all_to_all_single(
    inputs_by_rank: Sequence[Tensor], input_split_sizes: Sequence[Sequence[int]] | None = None
) -> list[Tensor]:
    """Rank s sends ``input_split_sizes[s][r]`` rows to rank r; by default, equal parts."""
    size = len(inputs_by_rank)
    splits: Sequence[Sequence[int] | None] = input_split_sizes or [None] * size
    pieces = [_split(t, sizes, size) for t, sizes in zip(inputs_by_rank, splits, strict=True)]
    return [torch.cat(received) for received in all_to_all(pieces)]


def barrier(inputs_by_rank: Sequence[float]) -> list[float]:
    """Given the time at which each rank arrives, the earliest at which each may leave."""
    return [max(inputs_by_rank) for _ in inputs_by_rank]


def _each(
    collective: Callable[..., list[Tensor]], lists: Sequence[Sequence[Tensor]], *options: object
) -> list[list[Tensor]]:
    if len(lengths := {len(tensors) for tensors in lists}) != 1:
        raise ValueError(f"every rank must give equally many tensors, not {sorted(lengths)}.")
    by_tensor = [collective(column, *options) for column in zip(*lists, strict=True)]
    return [[outputs[rank] for outputs in by_tensor] for rank in range(len(lists))]


def _reduce(tensors: Sequence[Tensor], op: Any) -> Tensor:
    _check_alike(tensors)
    kind = getattr(op, "op", op)  # a ReduceOp wraps its RedOpType
    name = str(getattr(kind, "name", kind)).lower()
    if name not in _COMBINE:
        raise ValueError(f"unknown reduce op {op!r}: choose from {', '.join(_COMBINE)}.")
    if (dtype := tensors[0].dtype).is_floating_point and dtype.itemsize == 1:  # has no arithmetic
        largest = torch.finfo(dtype).max
        return _reduce([each.float() for each in tensors], op).clamp(-largest, largest).to(dtype)
    if name == "premul_sum":
        if not hasattr(op, "op"):
            raise ValueError("premul_sum needs its factor: pass ReduceOp.PREMUL_SUM(factor).")
        tensors = [tensor * op.__getstate__()[1] for tensor in tensors]
    total = functools.reduce(_COMBINE[name], tensors).clone()
    if name != "avg":
        return total
    is_exact = not (total.is_floating_point() or total.is_complex())
    return total.div(len(tensors), rounding_mode="trunc" if is_exact else None).to(total.dtype)


def _split(
    tensor: Tensor, sizes: Sequence[int] | None, parts: int, dim: int = 0
) -> Sequence[Tensor]:
    if sizes:
        return tensor.split_with_sizes(list(sizes), dim)
    if tensor.ndim == 0 or tensor.size(dim) % parts:
        shape = tuple(tensor.shape)
        raise ValueError(f"dim {dim} of shape {shape} does not split into {parts} parts.")
    return tensor.tensor_split(parts, dim)


def _check_alike(tensors: Sequence[Tensor]) -> None:
    kinds = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    if len(set(kinds)) != 1:
        raise ValueError(f"every rank must give one tensor of one shape and dtype, not {kinds}.")


def check_one_per_rank(lists: Sequence[Sequence[object]], size: int) -> None:
    if any(len(pieces) != size for pieces in lists):
        lengths = [len(pieces) for pieces in lists]
        raise ValueError(f"a list must hold one item for each of {size} ranks, not {lengths}.")


def check_rank(name: str, root: int, inputs_by_rank: Sequence[object]) -> None:
    if not 0 <= root < len(inputs_by_rank):
        raise ValueError(
            f"{name}={root} is not among {len(inputs_by_rank)} ranks. It is a position in "
            "inputs_by_rank, so in a subgroup pass the group rank."
        )
