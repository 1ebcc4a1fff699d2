"""The functional collectives, which are private as a whole."""

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as funcol

from harness._compat.dispatcher import has_kernel

__all__ = ["AUTOGRAD_OPS", "OPS", "funcol", "has_derivative", "unwrapped", "waited"]

OPS = torch.ops._c10d_functional
AUTOGRAD_OPS = torch.ops._c10d_functional_autograd


def waited(tensor: Tensor) -> Tensor:
    """A functional collective's result, once it is there. Any other tensor as it is."""
    return tensor.wait() if isinstance(tensor, funcol.AsyncCollectiveTensor) else tensor


def unwrapped(tensor: Tensor) -> Tensor:
    """Like ``waited``, but the values may not be there yet."""
    return tensor.elem if isinstance(tensor, funcol.AsyncCollectiveTensor) else tensor


def has_derivative(op: str) -> bool:
    return has_kernel(f"_c10d_functional::{op}", "Autograd")
