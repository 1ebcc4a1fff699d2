"""The arguments that NCCL refuses, with the type and the first words of its error.

These follow torch's ProcessGroupNCCL.cpp. They hold whether or not the collective checks are on.
"""

from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from harness import backends
from harness._util.callers import where
from harness._util.regions import is_dense
from harness.sim.machine import machine
from harness.sim.memory import values
from harness.sim.nccl import reductions
from harness.sim.nccl.operations import MESSAGES, Operation
from harness.sim.ops.rules import asserts

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_GATHERS = ("_allgather_base_", "allgather_into_tensor_coalesced_")
_SCATTERS = ("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_")
_PREMULTIPLIED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SENDABLE = {getattr(torch, name) for name in backends.NCCL.dtypes or ()}
# torch's C++ views a complex tensor as real for these. For some others, its Python has done so.
_TAKE_COMPLEX = ("allreduce_", "reduce_", "broadcast_")
_THROUGH_TORCH_CUDA_NCCL = ("gather_", "scatter_", "alltoall_", "alltoall_base_")
_CONTIGUOUS = "Pass y = x.contiguous(), and if the call writes to it, x.copy_(y) afterwards"


def _refuse(kind: type[Exception], problem: str, advice: str) -> NoReturn:
    raise kind(f"{problem}. {advice}. Called at {where()}.")


def check_arguments(call: Operation) -> None:
    """Refuse what no backend could compute."""
    inputs, outputs = call.inputs, call.outputs
    for tensor in call.tensors:
        if tensor.layout is not torch.strided:
            problem = f"{call.name}: tensors must be dense, as on NCCL"
            _refuse(RuntimeError, problem, "Call to_dense(), or use a gloo group")
    for role, rank in (("root", call.get("root_rank")), ("peer", call.peer)):
        if rank is not None and not 0 <= rank < (size := call.group.size()):
            _refuse(ValueError, f"invalid {role} rank: {rank}", f"The group has {size} ranks")
    if not call.is_in_place:
        _check_sizes(call, inputs, outputs)
    if op := call.reduce_op:
        for tensor in outputs:
            _check_reduction(call, op, tensor)


def _check_sizes(call: Operation, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    rank, size = call.group.rank(), call.group.size()
    if call.name in (*_GATHERS, *_SCATTERS):
        pairs = zip(outputs, inputs, strict=True)
        for whole, part in pairs if call.name in _GATHERS else (pair[::-1] for pair in pairs):
            _check_shard(call.name in _GATHERS, whole, part, size)
    elif call.name in ("allgather_", "reduce_scatter_", "alltoall_"):
        lists = {"allgather_": [outputs], "reduce_scatter_": [inputs]}.get(call.name)
        for given in lists or (inputs, outputs):
            if len(given) != size:
                problem = f"{call.name} got a list of {len(given)} tensors in a group of {size}"
                _refuse(ValueError, problem, "Give it one for each rank")
        sent, received = (each[rank if len(each) == size else 0] for each in (inputs, outputs))
        if sent.numel() != received.numel():
            _refuse(
                ValueError,
                f"Tensor input and output of {call.name} must have the same number of elements, "
                f"but rank {rank} of the group gives itself {sent.numel()} and expects "
                f"{received.numel()}",
                "Size each item of a list for the rank at that position",
            )


def _check_shard(is_gather: bool, whole: Tensor, part: Tensor, size: int) -> None:
    if whole.dtype != part.dtype:
        problem = "output tensor must have the same type as input tensor"
        _refuse(TypeError, f"{problem}, not {whole.dtype} and {part.dtype}", "Convert one of them")
    if whole.numel() != part.numel() * size:
        problem = "input tensor must be the same size as output size times world size"
        if is_gather:
            problem = "output tensor size must be equal to world_size times input tensor size"
        advice = f"With {size} ranks, it needs {part.numel() * size} elements, not {whole.numel()}"
        _refuse(ValueError, problem, advice)


def _check_reduction(call: Operation, op: str, tensor: Tensor) -> None:
    if op == "AVG" and tensor.dtype is torch.bool:
        problem = "Cannot use ReduceOp.AVG with boolean inputs, as on NCCL"
        _refuse(TypeError, problem, "Convert them to a number's dtype")
    if op != "PREMUL_SUM":
        return
    if (dtype := tensor.dtype.to_real()) not in _PREMULTIPLIED:
        problem = f"PreMulSum Data type must be half, float, bfloat16 or double, not {dtype}"
        _refuse(TypeError, problem, "Multiply the tensor yourself, and use ReduceOp.SUM")
    if isinstance(factor := reductions.factor_of(call), Tensor):
        # For bfloat16, torch's NCCL backends differ in the dtype that they want.
        is_typed = factor.dtype is dtype or (dtype, factor.dtype) == (torch.bfloat16, torch.float32)
        if not is_typed or factor.device != tensor.device:
            _refuse(
                RuntimeError,
                f"PreMulSum factor type must match input data type, and NCCL reads it on the "
                f"device, but the factor is {factor.dtype} on {factor.device}",
                f"Pass a float, or factor.to('{tensor.device}', {dtype})",
            )


def check_support(call: Operation) -> None:
    """Refuse what gloo could do and NCCL cannot."""
    op = call.reduce_op
    if call.name == "recv_any_source_":
        problem = "ProcessGroupNCCL does not support recvAnysource"
        _refuse(NotImplementedError, problem, "Name the sender")
    if call.name == "allgather_coalesced_" and torch.__version__ < "2.15":
        problem = "ProcessGroupNCCL does not support allgather_coalesced"
        _refuse(NotImplementedError, problem, "Call all_gather for each tensor")
    if op and op.lower() in backends.NCCL.missing_ops:
        problem = f"Cannot use ReduceOp.{op} with NCCL"
        _refuse(ValueError, problem, "Use MIN or MAX, or gather and combine")
    dtypes = {tensor.dtype for tensor in call.tensors}
    for dtype in dtypes - _SENDABLE:
        problem = f"Input tensor data type is not supported for NCCL process group: {dtype}"
        _refuse(TypeError, problem, "Convert it, or view it as uint8")
    if call.name not in _TAKE_COMPLEX and (found := [d for d in dtypes if d.is_complex]):
        advice = "Pass torch.view_as_real() of each tensor"
        if call.name in _THROUGH_TORCH_CUDA_NCCL:
            _refuse(RuntimeError, f"Unconvertible NCCL type {found[0]}", advice)
        problem = f"Input tensor data type is not supported for NCCL process group: {found[0]}"
        _refuse(TypeError, problem, advice)
    for dtype in dtypes - reductions.REDUCIBLE if op else ():
        problem = f"Unsupported Float8 type for NCCL reduction: {dtype}"
        _refuse(RuntimeError, problem, "Convert it to a wider float")
    if op and dtypes & {*reductions.FLOAT8} and not machine.model.reduces_float8:
        _refuse(
            dist.DistBackendError,
            "NCCL error: invalid argument. FP8 reduction support begins with sm90 capable devices, "
            f"and the simulated {machine.model.name} is older",
            "Convert it to a wider float, or choose a card such as the H100",
        )
    if call.name == "allreduce_coalesced_" and len(dtypes) > 1:
        _refuse(TypeError, "Tensors must have identical type", "Reduce each dtype by itself")
    if not all(tensor.is_contiguous() for tensor in call.tensors):
        _check_layouts(call, call.inputs, call.outputs)


def check_nan(call: Operation) -> None:
    """Look for a NaN in what this rank contributes, as under ``TORCH_NCCL_NAN_CHECK``."""
    read, written = call.read_and_written()
    for tensor in read + written if call.is_in_place and call.reduce_op else read:
        if (
            values.is_float(tensor.dtype)
            and not values.is_missing(tensor)
            and (tensor != tensor).any()
        ):
            asserts.fail(call.name, "TORCH_NCCL_NAN_CHECK found a NaN in its input")


def _check_layouts(call: Operation, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """NCCL takes memory as it lies. Where torch lets that scramble the values, we refuse too."""
    if call.name in (*MESSAGES, "allreduce_coalesced_", "scatter_"):
        if not all(map(is_dense, call.tensors)):
            _refuse(ValueError, "Tensors must be non-overlapping and dense", _CONTIGUOUS)
        if call.is_in_place or len({tensor.stride() for tensor in call.tensors}) == 1:
            return
    formats: tuple[torch.memory_format, ...] = _FORMATS
    if call.name == "allgather_" and _is_even(outputs):  # which torch copies into one buffer
        together, formats = [inputs], _FORMATS[:1]
    elif call.name == "reduce_scatter_" and _is_even(inputs):
        together, formats = [outputs], _FORMATS[:1]
    elif call.name in (*_GATHERS, *_SCATTERS):
        together = [list(pair) for pair in zip(inputs, outputs, strict=True)]
    else:
        together = [inputs + outputs]
    for tensors in together:
        if not any(all(t.is_contiguous(memory_format=each) for t in tensors) for each in formats):
            strides = " and ".join(dict.fromkeys(str(tensor.stride()) for tensor in tensors))
            problem = f"Tensors must be contiguous, but {call.name} got the strides {strides}"
            _refuse(ValueError, problem, _CONTIGUOUS)


def _is_even(tensors: list[Tensor]) -> bool:
    return len({tensor.shape for tensor in tensors}) == 1
