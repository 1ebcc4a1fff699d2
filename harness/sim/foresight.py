"""Refusing a result that is too large for the device before the host has to hold it.

Other ops' results are refused once they are computed. These are the ones that can make a huge
tensor out of little, which would end the process on a laptop.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from harness.sim import machine, usage


def _of_size(position: int) -> Callable[[list[Any]], Any]:
    return lambda args: args[position]


def _product(position: int) -> Callable[[list[Any]], Any]:
    return lambda args: (*args[position].shape[:-1], *args[position + 1].shape[-1:])


def _repeated(args: list[Any]) -> Any:
    return args[0].numel(), *args[1]


def _spanned(args: list[Any]) -> Any:
    return [size if step else min(size, 1) for size, step in zip(*args, strict=False)]


def _broadcast(args: list[Any]) -> Any:
    first, second = (getattr(each, "shape", ()) for each in args[:2])
    if not first or not second or first == second:  # no larger than what is there already
        return [0]
    pairs = list(itertools.zip_longest(reversed(first), reversed(second), fillvalue=1))
    is_valid = all(a == b or 1 in (a, b) for a, b in pairs)
    return [a if b == 1 else b for a, b in pairs] if is_valid else [0]


# By the op's full name, which leaves out the overloads that write into a given tensor.
_SHAPES: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(("empty.memory_format", "zeros", "ones", "full"), _of_size(0)),
    **dict.fromkeys(("rand", "rand.generator", "randn", "randn.generator"), _of_size(0)),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), _of_size(1)),
    **dict.fromkeys(("randint", "randint.generator"), _of_size(1)),
    **dict.fromkeys(("randint.low", "randint.low_generator"), _of_size(2)),
    **dict.fromkeys(("clone", "_to_copy"), lambda args: args[0].shape),  # of an expanded tensor
    **dict.fromkeys(("mm", "bmm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm"), _product(1)),
    "repeat": _repeated,
    **dict.fromkeys(("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor"), _broadcast),
    "empty_strided": _spanned,
}


def admit_result(name: str, device: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    """``args`` are the host's views of the op's arguments."""
    __tracebackhide__ = True
    shape_of = _SHAPES.get(name.removeprefix("aten::"))
    if shape_of is None or device is None or device.type != machine.TYPE:
        return
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    layouts = {kwargs.get("layout") or torch.strided, *(each.layout for each in tensors)}
    if layouts != {torch.strided} or min(shape := shape_of(args), default=0) < 0:
        return
    dtype = kwargs.get("dtype")
    if dtype is None and tensors:
        dtype = tensors[0].dtype
    if dtype is None and name == "aten::full":
        dtype = torch.tensor(args[1], device=machine.CPU).dtype
    itemsize = (dtype or torch.get_default_dtype()).itemsize
    usage.by_device[device.index].admit(math.prod(shape) * itemsize)
