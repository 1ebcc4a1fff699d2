"""A small collective in a group with absent members. The nearest one that runs stands for each.

Everything here works on host views.
"""

import collections
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.sim.machine import CPU
from harness.sim.nccl import absent, transfers
from harness.sim.nccl.operations import Operation
from harness.stand_ins import Contents

_IDEMPOTENT = {
    "MIN": torch.fmin,
    "MAX": torch.fmax,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
}


def move(call: Operation, gloo: dist.ProcessGroupGloo, members: absent.Members) -> bool:
    """Write the call's results, and return whether they are guessed."""
    written, size = call.read_and_written()[1], len(members.ranks)
    source = absent.source_of(call)
    sent = _exchange(call, gloo, members, _pieces(call, size))
    if not written:
        return False
    of_each = [sent[member] for member in members.stand_ins]
    if call.reduce_op:
        own = slice(members.rank, None, size) if "scatter" in call.name else slice(None)
        results = _reduce(call, {member: pieces[own] for member, pieces in sent.items()}, members)
        for output, result in zip(written, results, strict=True):
            _write(output, [result])
    elif source is not None:
        if source in sent or absent.checks_replicas(call):
            _write(written[0], [of_each[source][0 if call.is_in_place else members.rank]])
        else:
            _write(written[0], [])  # and not the buffer of a stand-in, which may be uninitialised
    else:
        _collect(call, of_each, members.rank)
    return source not in sent


def _pieces(call: Operation, size: int) -> list[Tensor]:
    """List the flat inputs, cut up if each member gets a part."""
    if call.name == "alltoall_base_":
        return _rows(call.inputs[0], call.get("input_split_sizes"), size)
    flat = [each.reshape(-1) for each in call.inputs]
    if call.name in ("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"):
        return [piece for each in flat for piece in each.tensor_split(size)]
    return flat


def _rows(tensor: Tensor, counts: list[int], size: int) -> list[Tensor]:
    pieces = tensor.split_with_sizes(counts) if counts else tensor.tensor_split(size)
    return [each.reshape(-1) for each in pieces]


def _exchange(
    call: Operation, gloo: Any, members: absent.Members, pieces: list[Tensor]
) -> dict[int, list[Tensor]]:
    """Give each member that runs the pieces of all. Their sizes may differ."""
    if len(members.present) == 1:
        return {members.rank: [each.clone() for each in pieces]}

    def gather(own: Tensor) -> list[Tensor]:
        rows = [torch.empty_like(own) for _ in members.present]
        options = call.with_timeout(dist.distributed_c10d.AllgatherOptions())
        transfers.wait_on_gloo(dist.ProcessGroupGloo.allgather(gloo, [rows], [own], options))  # type: ignore[attr-defined]
        return rows

    if not pieces:  # only the root of a scatter has any
        pieces = [call.outputs[0].new_empty(0)] * len(members.ranks)
    sizes = gather(torch.tensor([each.nbytes for each in pieces], device=CPU))
    longest = max(int(each.sum()) for each in sizes)
    padding = torch.zeros(
        1 + longest - sum(p.nbytes for p in pieces), dtype=torch.uint8, device=CPU
    )
    flat = (each.clone(memory_format=torch.contiguous_format) for each in pieces if each.numel())
    data = gather(torch.cat([*(each.view(torch.uint8) for each in flat), padding]))
    return {
        member: [
            part.clone().view(like.dtype) if part.numel() else like[:0]
            for part, like in zip(row[: own.sum()].split(own.tolist()), pieces, strict=True)
        ]
        for member, own, row in zip(members.present, sizes, data, strict=True)
    }


def _reduce(
    call: Operation, sent: dict[int, list[Tensor]], members: absent.Members
) -> list[Tensor]:
    """Count each member's pieces once for each member that it stands for."""
    op, counts = call.reduce_op, collections.Counter(members.stand_ins)

    def reduce(*pieces: Tensor) -> Tensor:
        dtype = pieces[0].dtype
        wide = [each.double() if dtype.is_floating_point else each for each in pieces]
        weighted = [(each, counts[member]) for member, each in zip(sent, wide, strict=True)]
        if op in _IDEMPOTENT:
            return functools.reduce(_IDEMPOTENT[op], wide)
        if op == "BXOR":
            return functools.reduce(torch.bitwise_xor, (x * bool(n % 2) for x, n in weighted))
        if op == "PRODUCT":
            return functools.reduce(torch.mul, (x**n for x, n in weighted))
        total = functools.reduce(torch.add, (x * n for x, n in weighted))
        if op == "AVG":
            return total / len(members.ranks)
        return total if call.factor is None else total * call.factor

    return [*map(reduce, *sent.values())]


def _collect(call: Operation, of_each: list[list[Tensor]], rank: int) -> None:
    """Write the results of a gather or an all-to-all, which have a part from each member."""
    outputs, size = call.outputs, len(of_each)
    if call.name == "alltoall_base_":
        places = _rows(outputs[0], call.get("output_split_sizes"), size)
        parts = [_fitted(own[rank], place) for own, place in zip(of_each, places, strict=True)]
        _write(outputs[0], parts)
    elif call.name in ("_allgather_base_", "allgather_into_tensor_coalesced_"):
        for at, output in enumerate(outputs):
            _write(output, [own[at] for own in of_each])
    else:
        is_own_part = call.name == "alltoall_"
        parts = [own[rank] for own in of_each] if is_own_part else [p for o in of_each for p in o]
        for output, part in zip(outputs, parts, strict=True):
            _write(output, [part])


def _fitted(part: Tensor, place: Tensor) -> Tensor:
    """Where an absent member sends another size than its stand-in, nothing is known of it."""
    if part.numel() == place.numel():
        return part
    return torch.full((place.numel(),), Contents().number(place.dtype), device=CPU).to(place.dtype)


def _write(output: Tensor, parts: list[Tensor]) -> None:
    whole = torch.cat(parts) if parts else output.new_empty(0)
    output.copy_(_fitted(whole, output).view(output.shape))
