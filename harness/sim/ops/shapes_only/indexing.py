"""Ops for which values matter though their big input has none: reads, masks and indexes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness.sim.memory import values
from harness.sim.memory.values import is_missing, number_for
from harness.sim.ops import schemas
from harness.sim.ops.planning import New
from harness.sim.ops.shapes_only import guesses
from harness.sim.ops.shapes_only.guesses import Arguments

OPS = ("index", "_unsafe_index", "masked_select", "equal", "allclose")
_READS = {"_local_scalar_dense": "item", "equal": "equal", "allclose": "allclose"}
_ALONG_A_DIM = ("index_select", "gather", "index_add", "index_copy", "scatter", "scatter_add")


def note_reads(given: Arguments) -> None:
    short, args = given.op.short, given.args
    if not given.is_stand_in:
        return
    if short in _READS:
        values.note_read(_READS[short], schemas.leaves([*args]))
    elif short.endswith("index"):
        values.note_read("indexing by a mask", [*filter(_is_mask, args[1])], decides_shape=True)
    elif given.kwargs.get("output_size") is None:
        deciding = args[1:2] if short == "masked_select" else args
        values.note_read(short, schemas.leaves([*deciding]), decides_shape=True)


def answer(given: Arguments, run: Callable[..., Any]) -> Any:
    """Run such an op on a missing input, or return ``NotImplemented`` to leave it to its plan."""
    short, args = given.op.short, given.args
    if short == "_local_scalar_dense":
        return number_for(args[0]).item()
    if short in ("equal", "allclose"):
        if short == "equal" and args[0].shape != args[1].shape:
            return False
        one, other = (number_for(each) if is_missing(each) else each for each in args[:2])
        compare = torch.eq if short == "equal" else torch.isclose
        return bool(compare(one, other, *args[2:], **given.kwargs).all())
    if short == "nonzero" and not given.kwargs:
        return _nonzero(args[0])
    if short == "masked_select" and not given.kwargs:
        source, mask = torch.broadcast_tensors(*args)
        return run(_op("index.Tensor"), torch.ops.aten.index.Tensor, source, [mask])
    if short.endswith("index") and any(map(_is_mask, args[1])):
        columns = [_nonzero(each).unbind(1) if _is_mask(each) else [each] for each in args[1]]
        places = [each for own in columns for each in own]
        return run(given.op, given.op.overload, args[0], places, **given.kwargs)
    return NotImplemented


@functools.cache
def _op(name: str) -> schemas.Op:
    return schemas.Op(f"aten::{name}")


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _nonzero(mask: Tensor) -> Tensor:
    """A missing mask picks all or nothing."""
    if is_missing(mask):
        rows = mask.numel() if number_for(mask) else 0
        found = guesses.new_tensor(
            New(torch.empty(rows, mask.ndim, dtype=torch.long, device="meta"))
        )
    else:
        found = mask.nonzero()
    if (contents := values.of(mask)) is not None and contents.is_stand_in:
        values.spoil(found)
    return found


def check_bounds(given: Arguments) -> None:
    """Refuse a true index beyond a big tensor, such as a token beyond the vocabulary."""
    short, args = given.op.short.rstrip("_"), given.args
    if short == "embedding":
        _check(args[1], len(args[0]))
    elif short == "nll_loss_forward":
        _check(args[1], args[0].shape[-1], ignored=args[4])
    elif short in _ALONG_A_DIM and args[0].ndim:
        _check(args[2], args[0].shape[args[1]])
    elif short in ("index", "index_put", "_index_put_impl") and not any(map(_is_mask, args[1])):
        for index, size in zip(args[1], args[0].shape, strict=False):
            if index is not None:
                _check(index, size, lowest=-size)


def _check(index: Tensor, size: int, lowest: int = 0, ignored: int | None = None) -> None:
    contents = values.of(index)
    if index.numel() and (contents is None or contents.is_exact_as(index.dtype)):
        index = number_for(index) if is_missing(index) else index
        is_bad = (index < lowest) | (index >= size)
        if (bad := index[is_bad if ignored is None else is_bad & (index != ignored)]).numel():
            raise IndexError(f"index {int(bad[0])} is out of bounds for a size of {size}")
