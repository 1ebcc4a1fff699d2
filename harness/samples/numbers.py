"""Values that differ by element and by rank, and that reduce to one exact answer in any order."""

import functools
import math

import torch
from torch import Tensor

_SIGNIFICAND_LIMIT = {torch.bfloat16: 256, torch.float16: 2048, torch.complex32: 2048}
_LARGEST_LIMIT = 1 << 20  # leaves float32 room for halves and quarters
_LARGEST_VALUE = 1021  # more would only be harder to read


def exact_limit(dtype: torch.dtype) -> int:
    """Every whole number up to this magnitude is a value of ``dtype``."""
    if dtype is torch.bool:
        return _LARGEST_LIMIT
    if not (dtype.is_floating_point or dtype.is_complex):
        return min(torch.iinfo(dtype).max, _LARGEST_LIMIT)
    if dtype.itemsize == 1:
        return int(2 / torch.finfo(dtype).eps)
    return _SIGNIFICAND_LIMIT.get(dtype, _LARGEST_LIMIT)


def addends(count: int, dtype: torch.dtype, seed: int, rank: int = 0, terms: int = 8) -> Tensor:
    """``count`` values, of which ``terms`` add up exactly. Seed 0 counts on from rank to rank."""
    period = _period(max(1, min(exact_limit(dtype) // terms, _LARGEST_VALUE)))
    start, stride = seed * 37, seed * 101 % (period - 1) + 1
    # The period is prime, so that neither neighbours nor ranks meet before they must.
    first = rank * (count + (count % period == 0))
    lowest = (first * stride + start + 1) % period
    residues = torch.arange(lowest, lowest + count * stride, stride, device="cpu") % period
    if dtype is torch.bool:
        return residues * residues % period % 2 == 1
    values = (residues + period // 2) % period - period // 2
    if dtype.is_complex:
        return torch.complex(values.float(), -values.roll(1).float()).to(dtype)
    return (values if dtype.is_signed else residues % (period // 2 + 1)).to(dtype)


def wide_addends(count: int, dtype: torch.dtype, seed: int, rank: int, terms: int) -> Tensor:
    """Like ``addends``, with fractions and the dtype's full width, which a narrower one loses."""
    if dtype is torch.bool or dtype.itemsize == 1:
        return addends(count, dtype, seed, rank, terms)
    if not dtype.is_signed:  # torch cannot multiply these
        factor = min(torch.iinfo(dtype).max, 2**63 - 1) // terms // _LARGEST_VALUE | 1
        return (addends(count, dtype, seed, rank, terms).long() * factor).to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        limit = int(1 / torch.finfo(dtype).eps)
    else:
        limit = torch.iinfo(dtype).max
    factor = max(1, limit // terms // _LARGEST_VALUE - 1) | 1
    values = addends(count, dtype, seed, rank, terms) * factor
    return (
        values / 2 ** factor.bit_length()
        if values.is_floating_point() or values.is_complex()
        else values
    )


def factors(count: int, dtype: torch.dtype, seed: int, rank: int, terms: int) -> Tensor:
    """``count`` values, none of them 0, of which ``terms`` multiply exactly."""
    if dtype is torch.bool:
        return addends(count, dtype, seed, rank)
    limit = exact_limit(dtype)
    active = min(terms, limit.bit_length() - 1)  # the ranks beyond give only a sign
    largest = min(9, max(2, int(limit ** (1 / active))))
    steps = torch.arange(count, device="cpu") + seed
    values = torch.where((steps + rank) % terms < active, (steps + rank + 1) % largest + 1, 1)
    if dtype.is_signed:
        values = torch.where((steps // 2 + rank) % 3 == 2, -values, values)
    return values.to(dtype)


def arbitrary(count: int, dtype: torch.dtype, seed: int, rank: int = 0, terms: int = 8) -> Tensor:
    """Floats with full significands, so that sums round, and too small for those to overflow."""
    generator = torch.Generator().manual_seed(seed * 257 + rank)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = torch.randn(count, generator=generator, dtype=wide, device="cpu")
    spread = 4 // terms + (dtype.itemsize > 2)  # their product must stay in range too
    scales = torch.randint(-spread, spread + 1, (count,), generator=generator, device="cpu")
    return (values * 2.0**scales).to(dtype)


def with_specials(values: Tensor, seed: int, rank: int, nan: bool, infinity: bool) -> Tensor:
    """Some elements replaced, at places that differ by rank. Seed 0 starts with rank 0's first."""
    specials = [math.nan] * nan + [math.inf, -math.inf] * infinity
    period = min(7, len(values) + 1)  # so that short tensors get some too
    for index, special in enumerate(specials):
        values[(2 * index + rank + seed) % period :: period] = special
    return values


@functools.cache
def _period(largest: int) -> int:
    """The largest prime number of values from ``-largest`` to ``largest``."""
    odd = range(2 * largest + 1, 2, -2)
    return next(n for n in odd if all(n % d for d in range(3, math.isqrt(n) + 1)))
