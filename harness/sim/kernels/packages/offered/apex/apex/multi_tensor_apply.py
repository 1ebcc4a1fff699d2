"""Calling a kernel of ``amp_C`` on lists of tensors."""

from collections.abc import Callable
from typing import Any


class MultiTensorApply:
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], *args: Any) -> Any:
        return op(self.chunk_size, *args)


multi_tensor_applier = MultiTensorApply(2**16)
