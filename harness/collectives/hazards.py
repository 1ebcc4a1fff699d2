"""Calls that gloo takes without a word, and that corrupt data there or fail on NCCL."""

from typing import NamedTuple

import torch
from torch import Tensor

from harness import callers
from harness.collectives.arguments import layout_of
from harness.collectives.calls import RECV, Call
from harness.errors import CollectiveHazard

_BYTEWISE = ("scatter", "reduce_scatter", "all_to_all_single")


class Hazard(NamedTuple):
    name: str  # one of options.HAZARDS
    problem: str
    may_be_mismatch: bool = False  # if the peers differ, that is the better thing to report

    def error(self, call: Call) -> CollectiveHazard:
        return CollectiveHazard(
            f"{call.name} at {callers.describe(call.line)} {self.problem} "
            f"To allow it, pass allow_hazards=[{self.name!r}]."
        )


def find(call: Call, inputs: list[Tensor], outputs: list[Tensor], is_direct: bool) -> list[Hazard]:
    """Those that follow from sizes and types. A direct call is one in the user's own code."""
    hazards = []
    if hazard := _strided(call, inputs, outputs):
        hazards.append(hazard)
    if is_direct and call.op == "sum" and "bool" in call.dtypes and inputs[0].device.type != "cuda":
        problem = (
            "sums bools, and gloo stores the count in the bool's byte, where NCCL stores 1. "
            "Use ReduceOp.MAX for 'any', or convert to an integer dtype to count."
        )
        hazards.append(Hazard("bool-sum", problem))
    if feature := _missing_from_nccl(call):
        tensors = inputs or outputs
        if tensors[0].device.type == "sim":
            hazards.append(Hazard("gloo-only", f"uses {feature}"))
    return hazards


def _strided(call: Call, inputs: list[Tensor], outputs: list[Tensor]) -> Hazard | None:
    # Both backends copy the items of a gathered list one by one.
    is_gather = call.name in ("all_gather", "gather")
    buffers = inputs if is_gather or outputs is inputs else inputs + outputs
    layouts = [layout_of(tensor) for tensor in buffers]
    # These move bytes from the input to the output, so that even channels-last must be on both.
    is_reordered = call.name in _BYTEWISE and len(set(layouts)) > 1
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
    """The one that depends on addresses."""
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


def _missing_from_nccl(call: Call) -> str | None:
    if call.op in ("band", "bor", "bxor"):
        return (
            f"ReduceOp.{call.op.upper()}, which NCCL lacks. Use MIN or MAX, or gather and combine."
        )
    if call.name == RECV and call.peer is None:
        return "no src, and NCCL cannot receive from any source. Name the sender."
    if "int16" in call.dtypes:
        return "int16, which NCCL lacks. Convert to int32, or view the tensor as uint8."
    return None
