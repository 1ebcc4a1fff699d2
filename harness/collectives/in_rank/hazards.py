"""Calls that gloo takes without a word, and that corrupt data there or fail on NCCL."""

import inspect
import sys
import traceback
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from harness._util import callers
from harness.backends import Backend
from harness.collectives.calls import Call
from harness.collectives.in_rank.arguments import layout_of
from harness.errors import CollectiveHazard

_BYTEWISE = ("scatter", "reduce_scatter", "all_to_all_single")
_BYTEWISE_ON_NCCL = ("gather", "all_gather_into_tensor", "reduce_scatter_tensor")


class Hazard(NamedTuple):
    name: str  # one of options.HAZARDS
    problem: str
    may_be_mismatch: bool = False  # if the peers differ, that is the better thing to report

    def error(self, call: Call) -> CollectiveHazard:
        return CollectiveHazard(
            f"{call.name} at {callers.describe(call.line)} {self.problem} "
            f"To allow it, pass allow_hazards=[{self.name!r}]."
        )


def find(
    call: Call, inputs: list[Tensor], outputs: list[Tensor], is_direct: bool, backend: Backend
) -> list[Hazard]:
    """Find the hazards that follow from sizes and types.

    A direct call is one in the user's own code.
    """
    hazards = []
    if hazard := _strided(call, inputs, outputs, backend.stages_even_lists):
        hazards.append(hazard)
    if is_direct and call.op == "sum" and "bool" in call.dtypes and backend.counts_bools:
        problem = (
            "sums bools, and gloo stores the count in the bool's byte, where NCCL stores 1. "
            "Use ReduceOp.MAX for 'any', or convert to an integer dtype to count."
        )
        hazards.append(Hazard("bool-sum", problem))
    if backend.is_simulated and (feature := _missing_from(backend, call)):
        hazards.append(Hazard("gloo-only", f"uses {feature}"))
    return hazards


def _used_in_place(
    call: Call, inputs: list[Tensor], outputs: list[Tensor], as_on_nccl: bool
) -> list[Tensor]:
    """The buffers whose memory the backend takes as it lies. It copies the others one by one."""
    if outputs is inputs:
        return inputs
    if not as_on_nccl:
        return inputs if call.name in ("all_gather", "gather") else inputs + outputs
    # NCCL stages an even list in one contiguous buffer, and sends each item of an uneven one.
    if call.name == "all_gather" and _is_even(outputs):
        return inputs
    if call.name == "reduce_scatter" and _is_even(inputs):
        return outputs
    return inputs + outputs


def _is_even(tensors: list[Tensor]) -> bool:
    return len({tensor.shape for tensor in tensors}) == 1


def _strided(
    call: Call, inputs: list[Tensor], outputs: list[Tensor], as_on_nccl: bool
) -> Hazard | None:
    buffers = _used_in_place(call, inputs, outputs, as_on_nccl)
    layouts = [layout_of(tensor) for tensor in buffers]
    # Where bytes move from the input to the output, even channels-last must be on both.
    is_bytewise = call.name in _BYTEWISE or (
        as_on_nccl and call.name in _BYTEWISE_ON_NCCL and len(inputs) == 1
    )
    is_staged = as_on_nccl and outputs is not inputs and len(buffers) < len(inputs) + len(outputs)
    is_reordered = is_staged or (is_bytewise and len(set(layouts)) > 1)
    for tensor, layout in zip(buffers, layouts, strict=True):
        if layout.startswith("strides") or (layout == "channels_last" and is_reordered):
            return Hazard(
                "strided",
                f"got a non-contiguous view (shape {tuple(tensor.shape)}, strides "
                f"{tensor.stride()}). A backend may refuse it, or ignore the strides, which gives "
                "wrong values and overwrites memory outside the view. Pass y = x.contiguous(), "
                "and if the call writes to it, x.copy_(y) afterwards.",
                may_be_mismatch=_has_no_gaps(tensor),
            )
    return None


def _has_no_gaps(tensor: Tensor) -> bool:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 == tensor.numel()


def aliased(call: Call, inputs: list[Tensor], outputs: list[Tensor]) -> Hazard | None:
    """Find buffers that overlap, the one hazard that depends on addresses."""
    if outputs is inputs or (len(outputs) < 2 and call.family != "all_to_all"):
        return None
    starts = [t.data_ptr() for t in outputs if t.layout is torch.strided and t.numel()]
    if len(set(starts)) < len(starts):
        return Hazard(
            "aliased",
            "got one tensor several times among its outputs, as [tensor] * n gives, so the results "
            "overwrite each other. Make one each: [torch.empty_like(x) for _ in range(n)].",
        )
    if call.family == "all_to_all" and len(call.ranks) > 1:
        own = {tensor.data_ptr() for tensor in inputs if tensor.numel()}
        may_stay = 1 if call.name == "all_to_all" else 0  # the item that a rank keeps for itself
        if len(own.intersection(starts)) > may_stay:
            return Hazard(
                "aliased",
                "got the same memory as input and output, so it may send what it has just "
                "received. Give it a separate output.",
            )
    return None


def _missing_from(backend: Backend, call: Call) -> str | None:
    if call.op in backend.missing_ops:
        return (
            f"ReduceOp.{call.op.upper()}, which NCCL lacks. Use MIN or MAX, or gather and combine."
        )
    if call.is_wildcard and not backend.receives_from_any:
        return "no src, and NCCL cannot receive from any source. Name the sender."
    for dtype in call.dtypes:
        if dtype not in (backend.dtypes or [dtype]):
            return (
                f"{dtype}, which NCCL lacks. Convert to a dtype that it has, such as int32 or "
                "int64, or view the tensor as uint8."
            )
        if call.op and dtype not in (backend.reducible_dtypes or [dtype]):
            return f"{dtype}, which NCCL cannot reduce. Convert to a wider float."
    if call.name == "all_gather" and torch.__version__ < "2.15" and _is_coalesced_gather():
        return (
            "all_gather_coalesced, which NCCL lacks before torch 2.15. Call all_gather for each "
            "tensor."
        )
    return None


def _is_coalesced_gather() -> bool:
    """Whether the caller is ``all_gather_coalesced``.

    Only the stack tells: with one tensor, its arguments are those of a plain all_gather.
    """
    code = inspect.unwrap(c10d.all_gather_coalesced).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe()))
