"""Reading the arguments of torch's ``c10d::`` ops. A test fails when torch adds one not listed."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from harness._compat.dispatcher import arguments_of, op_named, op_names
from harness._compat.eager import premul_factor
from harness.collectives.calls import RECV, SEND, Call


class Signature(NamedTuple):
    name: str  # as in torch.distributed
    inputs: int | None  # positions among the op's arguments
    outputs: int | None


SIGNATURES = {
    "allreduce_": Signature("all_reduce", 0, 0),
    "allreduce_coalesced_": Signature("all_reduce", 0, 0),
    "reduce_": Signature("reduce", 0, 0),
    "broadcast_": Signature("broadcast", 0, 0),
    "allgather_": Signature("all_gather", 1, 0),
    "allgather_coalesced_": Signature("all_gather", 1, 0),
    "_allgather_base_": Signature("all_gather_into_tensor", 1, 0),
    "allgather_into_tensor_coalesced_": Signature("all_gather_into_tensor", 1, 0),
    "gather_": Signature("gather", 1, 0),
    "gather_into_tensor_": Signature("gather_into_tensor", 1, 0),
    "scatter_": Signature("scatter", 1, 0),
    "reduce_scatter_": Signature("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": Signature("reduce_scatter_tensor", 1, 0),
    "reduce_scatter_tensor_coalesced_": Signature("reduce_scatter_tensor", 1, 0),
    "alltoall_": Signature("all_to_all", 1, 0),
    "alltoall_base_": Signature("all_to_all_single", 1, 0),
    "send": Signature(SEND, 0, None),
    "recv_": Signature(RECV, None, 0),
    "recv_any_source_": Signature(RECV, None, 0),
    "barrier": Signature("barrier", None, None),
    "monitored_barrier_": Signature("monitored_barrier", None, None),
}


def communicating_ops() -> dict[str, Any]:
    """This torch's ops that take a process group. Their number differs by version."""
    ops = {name.removeprefix("c10d::"): op_named(name) for name in op_names("c10d")}
    return {name: op for name, op in ops.items() if "ProcessGroup" in str(arguments_of(op))}


class Reader:
    """Knows where one op keeps what."""

    def __init__(self, name: str, op: Any) -> None:
        signature = SIGNATURES.get(name, Signature(name, None, None))
        self.name, self._inputs, self._outputs = signature.name, signature.inputs, signature.outputs
        types = arguments_of(op)
        at = {argument: index for index, argument in enumerate(types)}
        self._group = next(at[each] for each, kind in types.items() if "ProcessGroup" in kind)
        self._op = at.get("reduce_op")
        self._root = at.get("root_rank")
        self._peer = at.get("dst", at.get("src"))
        self._tag = at.get("tag")
        self._splits = at.get("output_split_sizes")
        self._timeout = at.get("timeout")
        self._async = at.get("async_op")
        self._numbers = [i for i in (self._root, self._peer, self._tag) if i is not None]

    def key(self, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]) -> list[Any]:
        """Everything that ``describe`` reads from the arguments, in a form that is quick to get."""
        key: list[Any] = [self, len(inputs), None if self._op is None else args[self._op].op()]
        for tensor in inputs if inputs is outputs else inputs + outputs:
            strides = None if tensor.is_sparse else tensor.stride()
            key += tensor.shape, strides, tensor.dtype, tensor.device
        for index in self._numbers:
            key.append(args[index])
        if self._timeout is not None:
            key += args[self._timeout :]  # the dispatcher leaves it out if it has its default
        if self._splits is not None:
            key += tuple(args[self._splits]), tuple(args[self._splits + 1])
        return key

    def group(self, args: tuple[Any, ...]) -> dist.ProcessGroup:
        return dist.ProcessGroup.unbox(args[self._group])

    def is_async(self, args: tuple[Any, ...]) -> bool:
        """Whether the call is async. The dispatcher leaves the argument out if it is true."""
        return self._async is None or all(args[self._async :][:1])

    def timeout(self, args: tuple[Any, ...]) -> float | None:
        """Return the call's own timeout in seconds, if it has one."""
        milliseconds = sum(args[self._timeout :][:1]) if self._timeout is not None else 0
        return milliseconds / 1000 if milliseconds > 0 else None

    def factor(self, args: tuple[Any, ...]) -> float | Tensor | None:
        """Return the factor of a ``PREMUL_SUM``, or None if this torch does not show it."""
        assert self._op is not None
        return premul_factor(args[self._op])

    def tensors(self, args: tuple[Any, ...]) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs and the outputs, flattened. An in-place op's are the same list."""
        inputs = [] if self._inputs is None else _flatten(args[self._inputs])
        if self._outputs == self._inputs:
            return inputs, inputs
        return inputs, [] if self._outputs is None else _flatten(args[self._outputs])

    def describe(
        self,
        args: tuple[Any, ...],
        inputs: list[Tensor],
        outputs: list[Tensor],
        ranks: tuple[int, ...],
        line: tuple[str, int] | None,
    ) -> Call:
        payload = outputs if self.name in ("scatter", RECV) else inputs
        layouts = tuple([layout_of(tensor) for tensor in payload])
        sent, received = self._uneven_sizes(args, inputs, outputs, len(ranks))
        return Call(
            self.name,
            ranks,
            line,
            tuple([_dtype_name(tensor.dtype) for tensor in payload]),
            tuple([tuple(tensor.shape) for tensor in payload]),
            sum([tensor.numel() * tensor.element_size() for tensor in payload]),
            layouts if any(layouts) else (),
            "" if self._op is None else _op_name(args[self._op].op()),
            None if self._root is None else args[self._root],
            None if self._peer is None else args[self._peer],
            0 if self._tag is None else args[self._tag],
            sent,
            received,
        )

    def _uneven_sizes(
        self, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor], size: int
    ) -> tuple[tuple[int, ...], tuple[int, ...]] | tuple[None, None]:
        if self._splits is not None:
            sent = _elements(inputs[0], args[self._splits + 1], size)
            received = _elements(outputs[0], args[self._splits], size)
        elif self.name == "all_to_all" or (self.name == "all_gather" and len(inputs) == 1):
            sent = tuple([tensor.numel() for tensor in inputs]) * (size // len(inputs))
            received = tuple([tensor.numel() for tensor in outputs])
        else:
            return None, None
        # Lists of the wrong length are the backend's to refuse.
        if len({*sent, *received}) == 1 or not len(sent) == len(received) == size:
            return None, None
        return sent, received


def layout_of(tensor: Tensor) -> str:
    """Name the tensor's memory layout. The name is empty for a contiguous tensor."""
    if tensor.layout is not torch.strided:
        return "sparse"
    if tensor.is_contiguous():
        return ""
    if tensor.is_contiguous(memory_format=torch.channels_last) or tensor.is_contiguous(
        memory_format=torch.channels_last_3d
    ):
        return "channels_last"
    return f"strides={tensor.stride()}"


def _flatten(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return (
        [tensor for inner in value for tensor in inner]
        if value and isinstance(value[0], list)
        else value
    )


def _elements(tensor: Tensor, rows: Sequence[int], size: int) -> tuple[int, ...]:
    if not rows:
        return (tensor.numel() // size,) * size
    return tuple([count * math.prod(tensor.shape[1:]) for count in rows])


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _op_name(code: int) -> str:
    return dist.ReduceOp.RedOpType(code).name.lower()
