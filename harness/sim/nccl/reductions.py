"""Reductions in which NCCL differs from gloo, rebuilt from gloo's all-reduce of a copy.

Everything here works on host views. gloo's own reduce-scatters all-reduce a copy too, but their
works have no future, and they take no uneven list.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from harness import backends
from harness._compat.eager import premul_factor
from harness._util.callers import where
from harness.sim.machine import CPU
from harness.sim.nccl import transfers
from harness.sim.nccl.operations import Operation

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
REDUCIBLE = {getattr(torch, name) for name in backends.NCCL.reducible_dtypes or ()}
_SUMS = ("AVG", "PREMUL_SUM")


def launch(call: Operation, gloo: dist.ProcessGroupGloo) -> dist.Work:
    outputs, op = call.outputs, call.reduce_op
    rank, size = gloo.rank(), gloo.size()
    if call.name.startswith("allreduce") and _gloo_agrees(op, outputs[0].dtype):
        return call.on_gloo()
    # Each sum is of a list of pieces, and its output gets the elements from some start on.
    if call.name == "reduce_scatter_":
        sums = [(call.inputs, outputs[0], sum(piece.numel() for piece in call.inputs[:rank]))]
    else:
        shard = 0 if call.is_in_place else rank
        pairs = zip(call.inputs, outputs, strict=True)
        sums = [([whole], output, shard * output.numel()) for whole, output in pairs]
    copies = [_prepare(pieces, op, call.factor, size) for pieces, _, _ in sums]
    options = call.with_timeout(dist.AllreduceOptions())
    options.reduceOp = getattr(dist.ReduceOp, "SUM" if op in _SUMS else op)
    parts = [dist.ProcessGroupGloo.allreduce(gloo, [copy], options) for copy in copies]  # type: ignore[attr-defined]
    keeps_own = call.get("root_rank") not in (None, rank)  # NCCL's reduce only reads such a buffer

    def write_results() -> None:
        for copy, (_, output, start) in zip([] if keeps_own else copies, sums, strict=False):
            total = _conclude(copy[..., start : start + output.numel()], output.dtype, op, size)
            output.copy_(total.reshape(output.shape))

    return transfers.followed_by(parts, outputs, write_results)


def _gloo_agrees(op: str, dtype: torch.dtype) -> bool:
    if op == "SUM":
        return dtype not in (torch.bool, *FLOAT8)  # in a sum of bools gloo stores the count
    if op == "AVG":
        return dtype in (torch.float64, torch.float32, torch.bfloat16) or dtype.is_complex
    return op != "PREMUL_SUM" and dtype not in FLOAT8 and not _drops_nan(op, dtype)


def _drops_nan(op: str, dtype: torch.dtype) -> bool:
    """Tell whether it uses fmin or fmax, as NCCL does, which give NaN only for two NaNs."""
    return op in ("MIN", "MAX") and dtype.is_floating_point


def _prepare(pieces: list[Tensor], op: str, factor: float | None, size: int) -> Tensor:
    """A copy for gloo to reduce, with the elements in its last dimension."""
    flat = torch.cat([piece.reshape(-1) for piece in pieces])
    dtype = flat.dtype
    if dtype in FLOAT8 or (dtype is torch.bool and op == "SUM"):
        flat = flat.float()
    if factor is not None:  # which NCCL first rounds to the tensor's dtype
        flat *= torch.tensor(factor, dtype=dtype.to_real(), device=CPU)
    elif op == "AVG" and dtype is torch.float16:  # as NCCL does, so that the sum cannot overflow
        flat /= size
    elif _drops_nan(op, dtype):  # a second row tells whether any rank had a number
        loser, is_nan = (math.inf if op == "MIN" else -math.inf), flat.isnan()
        rows = [flat, torch.zeros_like(flat)]
        return torch.stack(rows).masked_fill_(is_nan, loser)
    return flat


def _conclude(total: Tensor, dtype: torch.dtype, op: str, size: int) -> Tensor:
    if _drops_nan(op, dtype):
        return total[0].masked_fill(total[1] != 0, math.nan)
    if op == "AVG" and dtype is not torch.float16:
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        total = total.div(size, rounding_mode="trunc" if is_integer else None)
    if dtype in FLOAT8:  # NCCL's conversion saturates
        total = total.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return total


def factor_of(call: Operation) -> float | Tensor:
    """The factor of a ``PREMUL_SUM``. If it is a tensor, that is the caller's own."""
    if (factor := premul_factor(call.get("reduce_op"))) is None:
        raise ValueError(
            "PREMUL_SUM needs its factor: pass op=torch.distributed._make_nccl_premul_sum(factor) "
            f"to a function of torch.distributed. Called at {where()}."
        )
    return factor
