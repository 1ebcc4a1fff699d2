"""Saying how a sharded value differs from the right one, and what that points to."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from harness._util.text import name_ranks
from harness.checks.pieces import Whole


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def magnitudes(tensor: Tensor) -> Tensor:
    """Absolute values, with 0 for those that are not finite."""
    return widen(tensor).abs().nan_to_num(0, 0, 0)


def largest(tensor: Tensor) -> float:
    """The largest finite magnitude, or 0."""
    if not tensor.numel():
        return 0.0
    if tensor.is_floating_point() and tensor.itemsize > 1:  # most need no copy in float64
        low, high = map(float, tensor.aminmax())
        if math.isfinite(low) and math.isfinite(high):
            return max(abs(low), abs(high))
    return float(magnitudes(tensor).max())


def is_finite(tensor: Tensor) -> bool:
    if tensor.numel() and tensor.is_floating_point() and tensor.itemsize > 1:  # in one pass
        return all(math.isfinite(float(bound)) for bound in tensor.aminmax())
    return bool(widen(tensor).isfinite().all())


def sample(tensor: Tensor) -> Tensor:
    """A small tensor as it is, and evenly spaced elements of a large one."""
    stride = tensor.numel() // 16384
    # An odd stride, since an even one would often visit only a few columns.
    return tensor.flatten()[:: stride | 1] if stride > 1 else tensor


def outlier_bound(tensor: Tensor) -> float:
    """The largest ordinary size. A mask's -1e9 must not set the scale for its neighbours."""
    sizes = magnitudes(tensor)
    present = sizes[sizes > 0]
    return 1000 * float(present.kthvalue(1 + len(present) // 10).values) if len(present) else 0.0


def non_outliers(tensor: Tensor) -> Tensor:
    return magnitudes(tensor) <= outlier_bound(tensor)


def root_mean_square(sizes: Tensor) -> float:
    return float(sizes.square().mean().sqrt()) if sizes.numel() else 0.0


def rounding_error(dtype: torch.dtype) -> float:
    """The relative error of one op. A long sum errs far more than once, in float32 or wider."""
    accumulator = torch.promote_types(dtype, torch.float32)
    return max(torch.finfo(dtype).eps, 64 * torch.finfo(accumulator).eps)


def scale_of(expected: Tensor, dtype: torch.dtype) -> Tensor:
    """What each element's rounding is relative to: itself, its neighbours, and the least normal."""
    sizes = magnitudes(expected)
    return (
        sizes
        + root_mean_square(sizes[non_outliers(expected)])
        + 4 * torch.finfo(dtype).smallest_normal
    )


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def differing(actual: Tensor, expected: Tensor, tolerance: Tensor | float) -> Tensor:
    """Which elements are further apart than ``tolerance``. NaN equals NaN."""
    if not is_inexact(expected) or (actual.dtype == expected.dtype and actual.equal(expected)):
        return actual != expected
    actual, expected = widen(actual), widen(expected)
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return ~(is_same | ((actual - expected).abs() <= tolerance))


def describe(whole: Whole, expected: Tensor, tolerance: Tensor | float, ranks: int) -> list[str]:
    """The error's size and hints at its cause, or nothing if every replica is within tolerance."""
    if whole.value.shape != expected.shape:
        return [f"its shape is {tuple(whole.value.shape)}, expected {tuple(expected.shape)}"]
    replicas = whole.differing_replicas
    versions: dict[int | None, Tensor] = {None: whole.value}
    versions.update(replicas.items())
    wrong = {rank: differing(value, expected, tolerance) for rank, value in versions.items()}
    faulty = [rank for rank, elements in wrong.items() if elements.any()]
    if not faulty:
        return []
    actual, elements = versions[faulty[0]], wrong[faulty[0]]
    lines = [_size_of_error(actual, expected, elements, tolerance)]
    if faulty[0] is not None:
        lines.append(f"replicas disagree: it is wrong on {name_ranks(filter(None, faulty))} only")
    elif any(differing(other, actual, tolerance).any() for other in replicas.values()):
        lines.append(
            f"replicas disagree: the copy on {name_ranks(replicas)} differs from the first, "
            "as when a reduction or a broadcast is missing"
        )
    if faulty[0] is None:
        lines += _wrong_shards(whole, elements)
    return [*lines, *_patterns(widen(actual), widen(expected), tolerance, ranks)]


def _size_of_error(actual: Tensor, expected: Tensor, wrong: Tensor, limit: Tensor | float) -> str:
    errors = (widen(actual) - widen(expected)).abs().nan_to_num(torch.inf).where(wrong, -1)
    worst = tuple(int(index) for index in torch.unravel_index(errors.argmax(), errors.shape))
    allowed = float(limit[worst] if isinstance(limit, Tensor) else limit)
    share = ""
    if scale := largest(expected):
        share = f", {float(errors[worst]) / scale:.2%} of the reference's largest value"
    got, wanted = (_number(tensor[worst].item()) for tensor in (actual, expected))
    if not worst:
        return f"it is {got}, expected {wanted} (rounding allows an error of {allowed:.2g})"
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; the worst is {list(worst)}: "
        f"{got}, expected {wanted} (off by {float(errors[worst]):.3g}{share}; "
        f"rounding allows {allowed:.2g})"
    )


def _number(value: complex) -> str:
    return f"{value:.8g}" if isinstance(value, float | complex) else repr(value)


def _wrong_shards(whole: Whole, wrong: Tensor) -> Iterator[str]:
    held = [piece for piece in whole.pieces if piece.values.numel()]
    hit = [piece for piece in held if piece.within(wrong).any()]
    if hit and len(hit) < len(held):
        starts = sorted({tuple(part.start or 0 for part in piece.region) for piece in held})
        which = {tuple(part.start or 0 for part in piece.region) for piece in hit}
        label = "some shards"
        if len(which) == 1:
            label = {starts[0]: "the first shard", starts[-1]: "the last shard"}.get(
                which.pop(), "one shard"
            )
        yield f"only {label} ({name_ranks({piece.rank for piece in hit})})"


def _patterns(actual: Tensor, expected: Tensor, limit: Tensor | float, ranks: int) -> Iterator[str]:
    if not actual.isfinite().all() and expected.isfinite().all():
        yield "it holds NaN or infinity, and the reference does not"
    elif not actual.any():
        yield "it is all zeros"
    elif factor := _factor(actual, expected, limit, ranks):
        yield f"{factor} the reference"
    elif actual.numel() > 1 and not actual.is_complex():
        ours, theirs = (tensor.flatten().sort().values for tensor in (actual, expected))
        if not differing(ours, theirs, float(torch.as_tensor(limit).max())).any():
            yield "it has the reference's values, in another order"


def _factor(actual: Tensor, expected: Tensor, limit: Tensor | float, ranks: int) -> str | None:
    def fits(factor: float) -> bool:
        return not differing(actual, expected * factor, limit * max(1, abs(factor)) + 1e-12).any()

    for count in (n for n in range(ranks, 1, -1) if ranks % n == 0):
        name = f"world size ({count})" if count == ranks else f"{count}"
        if fits(count):
            return f"exactly {name} times"
        if fits(1 / count):
            return f"exactly 1/{name} times"
    if expected.count_nonzero() > 1:
        fitted = float((actual * expected.conj()).sum().real / expected.abs().square().sum())
        if fits(fitted):
            return f"exactly {fitted:.4g} times"
    return None
