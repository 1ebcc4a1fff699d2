"""The dtypes that only one of CUDA and the CPU has for an op.

benchmarks/sim_op_coverage.py writes the table, dtypes.json, from torch's own database of ops.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from harness._util.callers import where

TABLE = Path(__file__).with_suffix(".json")
_table = json.loads(TABLE.read_text())
_NAMES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
    torch.bool: "Bool",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.complex32: "ComplexHalf",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}
_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.float32),
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), torch.double),
    torch.complex32: torch.complex64,
    torch.bool: torch.uint8,
}
_LACKING = {row: frozenset(names.split()) for row, names in _table["cuda lacks"].items()}
_PROMOTING = ("igamma", "igammac")  # the refused ops whose operands may differ in dtype


def name_of(dtype: torch.dtype) -> str:
    """Return the dtype's name in torch's C++."""
    return _NAMES.get(dtype, str(dtype))


def case_of(op: str, args: tuple[Any, ...]) -> tuple[str, str | None]:
    """Return the row of the table and the dtype to look up for a call."""
    for first in args:
        if isinstance(first, Tensor):
            dtype = torch.result_type(*args[:2]) if op in _PROMOTING else first.dtype
            return f"{op}:{args[4]}" if op == "scatter_reduce" else op, _NAMES.get(dtype)
    return op, None


def launches_a_dense_kernel(args: tuple[Any, ...]) -> bool:
    return all(t.layout is torch.strided and t.numel() for t in args if isinstance(t, Tensor))


def _refusing(op: str, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    row, dtype = case_of(op, args)
    if dtype in _LACKING.get(row, ()) and launches_a_dense_kernel(args):
        raise NotImplementedError(
            f"{_table['words'][op].format(dtype)}. The CPU may have this kernel, but CUDA does "
            f"not: convert the input, or compute on the CPU. Called at {where()}."
        )
    return compute(*args, **kwargs)


def lacking_in(error: Exception) -> torch.dtype | None:
    """The dtype that a CPU kernel says it lacks, if there is a wider one."""
    return next((each for each in _WIDER if f"for '{_NAMES[each]}'" in str(error)), None)


def widened(
    dtype: torch.dtype, compute: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Compute with a wider dtype in place of ``dtype``, and round once."""
    narrow = {_WIDER[dtype]: dtype}
    if dtype is torch.complex32:  # some results are real
        narrow[torch.float32] = torch.float16
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def widen(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _WIDER[dtype] if value is dtype else value
        if value.dtype not in narrow.values():
            return value
        copy = value.to(_WIDER[value.dtype])
        copies[id(copy)] = copy, value
        return copy

    def rounded(value: Tensor) -> Tensor:
        if id(value) in copies:
            return copies[id(value)][1]
        if any(value is each for each in (*args, *kwargs.values())):
            return value
        return value.to(narrow.get(value.dtype, value.dtype))

    result = compute(*tree_map(widen, args), **tree_map(widen, kwargs))
    returned = {id(each) for each in tree_leaves(result)}
    for copy, original in copies.values():
        if id(copy) in returned or not copy.allclose(original.to(copy.dtype), 0, 0, equal_nan=True):
            original.resize_(copy.shape).copy_(copy)
    asked = kwargs.get("dtype")
    return tree_map_only(Tensor, rounded, result) if asked in (None, dtype) else result


def _supplying(op: str, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return compute(*args, **kwargs)
    except NotImplementedError as error:
        dtype = lacking_in(error)
        if dtype is None or _NAMES[dtype] not in _table["cpu lacks"][op].split():
            raise
    return widened(dtype, compute, args, kwargs)


SUPPLYING = dict.fromkeys(_table["cpu lacks"], _supplying)
REFUSING = dict.fromkeys(_table["words"], _refusing)
