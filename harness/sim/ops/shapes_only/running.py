"""Running one op on CPU tensors of which some may lack values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness._util.callers import where
from harness.errors import HarnessError
from harness.sim.memory import storages, values
from harness.sim.memory.values import INTEGER_LIMIT, is_float, is_missing
from harness.sim.ops import planning
from harness.sim.ops.planning import Plan
from harness.sim.ops.schemas import Op, leaves, map_tensors
from harness.sim.ops.shapes_only import guesses, indexing
from harness.sim.ops.shapes_only.guesses import Arguments

_MOST_COMPUTED = 2**28  # bytes of missing input, for an op that only its kernel can answer


def run(op: Op, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if op.is_foreach and (parts := _split_lists(args)) is not None:
        return _run_in_parts(op, compute, parts, kwargs)
    if op.short == "copy_":
        _take_true_values(*args[:2])
    given = Arguments(op, args, kwargs)
    if given.has_other_layout:
        return _compute(given, compute)
    if op.depends_on_values or op.short in indexing.OPS:
        indexing.note_reads(given)
        if given.missing and (answer := indexing.answer(given, run)) is not NotImplemented:
            return answer
    if given.is_stand_in and op.short in guesses.SKIPPED_CHECKS:
        return None
    tensors: list[Tensor] = []
    plan = planning.plan(op, args, kwargs, tensors) if op.needs_plan else Plan()
    if plan.error is not None:
        return _without_plan(given, compute, *plan.error)
    for at, new in plan.resized:
        _resize(tensors[at], new)
    if plan.resized:
        given = Arguments(op, args, kwargs)
    if _can_compute(given, plan):
        return _compute(given, compute)
    indexing.check_bounds(given)
    return guesses.skip(given, plan, tensors, compute)


def _take_true_values(target: Tensor, source: Tensor) -> None:
    """Give a fresh storage memory for a copy of true values.

    A CPU kernel may have made it, and then reads it unseen. Or it has no dtype yet, and may be ids.
    """
    if not (is_missing(target) and isinstance(source, Tensor) and source.layout is torch.strided):
        return
    contents, is_whole = values.of(target), values.covers_storage(target)
    if contents is not None and contents.is_fresh and is_whole and values.of(source) is None:
        values.give_values(target)


def _can_compute(given: Arguments, plan: Plan) -> bool:
    """Tell whether all inputs are known, and the results small enough to be held."""
    if given.is_stand_in and guesses.picks_by_value(given):
        return False
    if given.missing and not all(map(_is_known, given.missing)):
        return False
    # What integers shape, such as a mask of floats or a router's choices, steers the job as well.
    is_steered = any(not is_float(each.dtype) and each.numel() > 1 for each in given.present)
    if not is_steered and any(map(is_missing, given.written)):
        return False
    if is_steered and given.op.short == "_to_copy" and not is_float(plan.new[0].dtype):
        return True
    return not any(
        new.nbytes > INTEGER_LIMIT
        if is_steered and is_float(new.dtype)
        else values.is_too_big(new.nbytes, new.dtype)
        for new in plan.new
    )


def _is_known(missing: Tensor) -> bool:
    """Whether the program has filled it with one number, and it is small enough to compute with."""
    contents = values.of(missing)
    if contents is None or not contents.is_exact_as(missing.dtype):
        return False
    return max(missing.nbytes, missing.untyped_storage().nbytes()) <= INTEGER_LIMIT


def _compute(given: Arguments, compute: Callable[..., Any]) -> Any:
    args, kwargs, is_stand_in = given.args, given.kwargs, given.is_stand_in
    if given.missing:
        for each in given.written:
            if is_missing(each):
                values.give_values(each)
        args = map_tensors(values.with_values, args)
        kwargs = {name: map_tensors(values.with_values, each) for name, each in kwargs.items()}
    result = compute(*args, **kwargs)
    for each in given.overwritten:
        values.note_written(each, is_stand_in)
    if is_stand_in:
        map_tensors(guesses.keep_finite, [given.written, result])
    return result


def _without_plan(
    given: Arguments, compute: Callable[..., Any], error: type[Exception], words: str
) -> Any:
    """Compute an op that has no meta kernel, or else raise what that has found wrong."""
    lacks_kernel = issubclass(error, NotImplementedError) or "fake impl" in words
    if given.missing and not (lacks_kernel or given.op.depends_on_values):
        raise error(words)
    if sum(each.untyped_storage().nbytes() for each in given.missing) > _MOST_COMPUTED:
        raise HarnessError(
            f"{given.op.name} cannot run under shapes_only at {where()}: it got a big tensor, and "
            "the shapes of its results are not known without values. If it is a custom op, give it "
            "a fake kernel with torch.library.register_fake."
        )
    return _compute(given, compute)


def _resize(host: Tensor, new: planning.New) -> None:
    storage = host.untyped_storage()
    needed = new.nbytes + int(host.storage_offset()) * host.itemsize
    if needed > storage.nbytes() and not values.resize(storage, needed, new.dtype):
        storage.resize_(needed)
    storages.set_storage(host, storage, host.storage_offset(), new.shape, new.strides)


# An optimizer's lists hold big and small tensors, and the small ones keep their values.

_Parts = list[tuple[list[int], list[Any]]]  # the positions in the lists, and the arguments


def _split_lists(args: Sequence[Any]) -> _Parts | None:
    lists = [each for each in args if isinstance(each, list)]
    rows = [*zip(*lists, strict=False)]
    has_scalars = any(isinstance(each, Tensor) and each.numel() > 1 for each in args)
    if has_scalars or any(len(each) != len(rows) for each in lists):
        return None
    by_kind: dict[object, list[int]] = {}
    for at, row in enumerate(rows):
        found = [values.of(each) for each in leaves([*row]) if each.layout is torch.strided]
        states = [(each.is_missing, each.is_stand_in) for each in found if each is not None]
        by_kind.setdefault(max(states, default=None), []).append(at)
    if len(by_kind) < 2:
        return None
    return [
        (places, [[arg[at] for at in places] if isinstance(arg, list) else arg for arg in args])
        for places in by_kind.values()
    ]


def _run_in_parts(op: Op, compute: Callable[..., Any], parts: _Parts, kwargs: Any) -> Any:
    results: dict[int, Tensor] = {}
    for places, args in parts:
        results.update(zip(places, run(op, compute, *args, **kwargs) or (), strict=False))
    return [results[at] for at in sorted(results)] if results else None
