"""Reading and copying batches, arguments and outputs. A module in one is not part of its data."""

import copy
import types
from collections.abc import Callable, ItemsView, Iterator, ValuesView
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness._compat.modes import unwatched
from harness.checks.walk import attributes
from harness.checks.walk.flattening import Leaf, leaves
from harness.checks.walk.parts import OPAQUE, contents_of, is_numeric_array, reached, tensor_ids

Tree = TypeVar("Tree")


def without_numpy(value: object) -> object:
    """An array as a tensor, and a NumPy number as Python's. Anything else as it is."""
    if is_numeric_array(value):
        return torch.from_numpy(np.array(value))
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufc" else value


def result_leaves(root: object) -> dict[str, Leaf]:
    return leaves(root, without_numpy, closed=(nn.Module, Optimizer))


def as_tensor(value: object) -> object:
    """A number as a tensor, and anything else as it is. The op that makes it stays unseen."""
    if not isinstance(value, int | float | complex) or (abs(value) >= 2**63 and type(value) is int):
        return value
    with unwatched():
        return torch.from_numpy(np.array(value))


def tensor_leaves(root: object) -> list[Leaf]:
    found = leaves(root, closed=(nn.Module, Optimizer, Iterator, Tensor))
    return [leaf for leaf in found.values() if isinstance(leaf.value, Tensor)]


def tensors_of(root: object) -> list[Tensor]:
    return [leaf.value for leaf in tensor_leaves(root)]


def copy_with(root: Tree, convert: Callable[[Tensor], Tensor]) -> Tree:
    """A deep copy with ``convert(tensor)`` for each tensor. What cannot be opened is shared."""
    found = [each.part.value for each in reached(root, closed=(Tensor, nn.Module, Optimizer))]
    memo: dict[int, object] = {
        id(each): convert(each) for each in found if isinstance(each, Tensor)
    }
    memo |= {id(each): each for each in found if id(each) not in memo and _is_shared(each)}
    for each in reversed(found):  # deepcopy refuses these
        if isinstance(each, types.MappingProxyType | ItemsView):
            inner = copy.deepcopy(dict(each), memo)
            is_view = isinstance(each, ItemsView)
            memo[id(each)] = inner.items() if is_view else types.MappingProxyType(inner)
        elif isinstance(each, ValuesView):
            memo[id(each)] = copy.deepcopy(dict(enumerate(each)), memo).values()
    return copy.deepcopy(root, memo)


def _is_shared(value: object) -> bool:
    if isinstance(value, np.ndarray | bytearray):
        return False
    if isinstance(value, (*OPAQUE, nn.Module, Optimizer, Iterator, torch.ScriptObject)):
        return True
    is_open = attributes.is_plain(value) and attributes.of_instance(value)
    return not (is_open or contents_of(value) is not None or tensor_ids(value))
