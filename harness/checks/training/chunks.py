"""Going through large tensors in parts that fit in the cache, so that no copy of one is made."""

from collections.abc import Iterator

from torch import Tensor

_SIZE = 1 << 16


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching flat parts of tensors of one shape."""
    return zip(*(tensor.reshape(-1).split(_SIZE) for tensor in tensors), strict=True)
