"""Making ``torch.compile`` treat every size as a symbol."""

import contextlib
from collections.abc import Iterator

import torch
import torch.fx.experimental._config
from torch._dynamo import lookup_backend

__all__ = ["lookup_backend", "symbolic_sizes"]


@contextlib.contextmanager
def symbolic_sizes() -> Iterator[None]:
    """Have the block compile with symbolic sizes.

    Sizes may come from a tensor's values, and two that are equal by chance share no symbol.
    """
    with (
        torch._dynamo.config.patch(capture_scalar_outputs=True),
        torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield
