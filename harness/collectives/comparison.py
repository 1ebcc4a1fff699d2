"""How close to its reference the result of a collective must be."""

import torch
from torch import Tensor


def wrong_elements(
    got: Tensor, wanted: Tensor, op: str, ranks: int, magnitude: Tensor | None = None
) -> Tensor:
    """Which elements are wrong, flat. ``op`` is empty for a collective that only copies.

    Where the result rounds, ``wanted`` is computed in float64, and ``magnitude`` is the same
    reduction of the inputs' absolute values.
    """
    got, wanted = got.contiguous().view(-1), wanted.contiguous().view(-1)
    if magnitude is None and not op:  # a copy is the same to the bit, NaN included
        return (_bytes(got) != _bytes(wanted)).any(dim=1)
    dtype = got.dtype
    if is_float8 := dtype.is_floating_point and dtype.itemsize == 1:  # it has no arithmetic
        got, wanted = got.double(), wanted.double()
    is_same = (got == wanted) | (got.isnan() & wanted.isnan())
    if magnitude is None:
        return ~is_same
    # In any order, each step rounds by at most half an eps of a partial result.
    limits, magnitude = torch.finfo(dtype), magnitude.reshape(-1)
    bound = ranks * limits.eps * (magnitude + limits.smallest_normal)
    is_close = ((got - wanted).abs() <= bound) & got.isfinite() & wanted.isfinite()
    peak = magnitude * (ranks if op == "avg" else 1)
    may_overflow = (peak >= limits.max) & peak.isfinite()
    if is_float8:  # NCCL saturates each partial result, so after that any value may be left
        return ~(is_close | is_same | (peak > limits.max))
    return ~(is_close | is_same | (may_overflow & ~got.isfinite()))


def _bytes(flat: Tensor) -> Tensor:
    dense = flat.resolve_conj().resolve_neg().as_strided(flat.shape, (1,))
    return dense.view(torch.uint8).view(-1, flat.element_size())
