"""The functional collectives that write into tensors they are given, and return those."""

from collections.abc import Sequence

from torch import Tensor

from harness.reference import collectives
from harness.reference.collectives import Op


def all_reduce_(inputs_by_rank: Sequence[Tensor], op: Op = "sum") -> list[Tensor]:
    """``all_reduce``, written into the inputs."""
    return _write(inputs_by_rank, collectives.all_reduce(inputs_by_rank, op))


def all_reduce_coalesced_(
    inputs_by_rank: Sequence[Sequence[Tensor]], op: Op = "sum"
) -> list[list[Tensor]]:
    """``all_reduce_coalesced``, written into the inputs."""
    return list(map(_write, inputs_by_rank, collectives.all_reduce_coalesced(inputs_by_rank, op)))


def broadcast_(inputs_by_rank: Sequence[Tensor], src: int = 0) -> list[Tensor]:
    """``broadcast``, written into the inputs."""
    return _write(inputs_by_rank, collectives.broadcast(inputs_by_rank, src))


def all_gather_into_tensor_out(
    inputs_by_rank: Sequence[Tensor], *, out: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """``all_gather_into_tensor``, written into ``out``, which has one tensor for each rank."""
    results = collectives.all_gather_into_tensor(inputs_by_rank)
    return results if out is None else _write(out, results)


def reduce_scatter_tensor_out(
    inputs_by_rank: Sequence[Tensor], op: Op = "sum", *, out: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """``reduce_scatter_tensor``, written into ``out``, which has one tensor for each rank."""
    results = collectives.reduce_scatter_tensor(inputs_by_rank, op)
    return results if out is None else _write(out, results)


def _write(targets: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(targets, results, strict=True)
    return [target.copy_(result.reshape(target.shape)) for target, result in pairs]
