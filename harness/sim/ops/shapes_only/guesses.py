"""The results of an op that is not computed. They are finite, and the same on every rank."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._util.callers import where
from harness.sim.machine import CPU
from harness.sim.memory import storages, values
from harness.sim.memory.values import FLOAT_LIMIT, INTEGER_LIMIT, is_float
from harness.sim.ops import workspaces
from harness.sim.ops.call import OnHost
from harness.sim.ops.planning import Given, New, Plan
from harness.sim.ops.schemas import Op, leaves, map_tensors
from harness.stand_ins import Contents, Number

SKIPPED_CHECKS = ("_assert_async", "_linalg_check_errors")
# These replace all of the tensor that they write, as out= does. Others, such as add_, change it.
_OVERWRITING = frozenset(
    "copy_ fill_ zero_ normal_ uniform_ _foreach_copy_ _foreach_zero_".split()  # noqa: SIM905
)
# Like pointwise ops, these give equal elements for equal elements.
_UNIFORM = frozenset(
    """
    copy_ _to_copy clone fill_ fill zero_ zeros ones full zeros_like ones_like full_like new_zeros
    new_ones new_full masked_fill masked_fill_ repeat
    """.split()  # noqa: SIM905
)
_KEEPING_THE_NUMBER = ("all", "any", "amax", "amin", "max", "min", "mean")
_PICKING = {"topk": 2, "sort": 1, "max": 1, "min": 1, "argmax": 1, "argmin": 1, "multinomial": 9}
"""The ops that choose indexes by value, with the position of their ``dim``."""
_SEEDS_ON_HOST = ("_scaled_dot_product_efficient_attention", "_efficient_attention_forward")


class Arguments:
    """One call's tensors by what is known of them, but for a template as of ``zeros_like``."""

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.present: list[Tensor] = []  # that it reads
        self.missing: list[Tensor] = []  # that it reads or writes
        self.written: list[Tensor] = []
        self.overwritten: list[Tensor] = []
        self.is_stand_in = self.has_other_layout = False  # of anything that it reads
        for slot in op.slots:
            if slot.is_template:
                continue
            if isinstance(key := slot.key, str):
                value, is_overwritten = kwargs.get(key), slot.is_written
            else:
                value = args[key] if key < len(args) else None
                is_overwritten = slot.is_written and op.short in _OVERWRITING
            for tensor in (value,) if isinstance(value, Tensor) else leaves(value):
                self._add(tensor, slot.is_written, is_overwritten)

    def _add(self, tensor: Tensor, is_written: bool, is_overwritten: bool) -> None:
        if tensor.layout is not torch.strided:
            self.has_other_layout = True
            return
        if is_written:
            self.written.append(tensor)
        if is_overwritten:
            self.overwritten.append(tensor)
        contents = values.of(tensor)
        if contents is not None and contents.is_missing:
            self.missing.append(tensor)
        elif not is_overwritten:
            self.present.append(tensor)
        if contents is not None and not is_overwritten and not contents.is_exact_as(tensor.dtype):
            self.is_stand_in = True


def skip(given: Arguments, plan: Plan, tensors: list[Tensor], compute: Callable[..., Any]) -> Any:
    """Do to the op's results and arguments what stands in for running it."""
    _check_dtypes(given)
    fill, is_exact = _fill_for(given, plan, compute)
    for each in given.overwritten:
        values.overwrite(each, fill, is_exact)
    if not given.overwritten:
        for each in given.written:
            if fill is not None:
                values.overwrite(each, fill, is_exact)
            else:  # a small one keeps its values, as GradScaler's found_inf must
                keep_finite(each)
    result = _make(plan.result, given, tensors, fill, is_exact)
    if given.op.short in _SEEDS_ON_HOST:
        return *result[:2], *map(OnHost, result[2:4]), *result[4:]
    return result


def _make(
    planned: Any, given: Arguments, tensors: list[Tensor], fill: Number | None, is_exact: bool
) -> Any:
    if isinstance(planned, New):
        is_index = planned.dtype is torch.int64 and planned.nbytes <= INTEGER_LIMIT
        if is_index and given.is_stand_in and picks_by_value(given):
            return _picks(given, planned)
        return new_tensor(planned, fill, is_exact)
    if isinstance(planned, (list, tuple)):
        return type(planned)([_make(each, given, tensors, fill, is_exact) for each in planned])
    return tensors[planned.at] if isinstance(planned, Given) else planned


def new_tensor(new: New, fill: Number | None = None, is_exact: bool = False) -> Tensor:
    if new.nbytes > FLOAT_LIMIT:
        storage = values.new_storage(new.nbytes, Contents(True, not is_exact, fill, new.dtype))
        return storages.tensor_at(storage, new.view)
    tensor = storages.tensor_at(torch.UntypedStorage(new.nbytes, device=CPU), new.view)
    values.overwrite(tensor, fill, is_exact)
    return tensor


def keep_finite(tensor: Tensor) -> None:
    """Mark a result as a stand-in. Arithmetic on equal numbers is apt to give NaN, as in 0 / 0."""
    if tensor.layout is torch.strided:
        values.spoil(tensor)
        is_wide = tensor.dtype.is_floating_point and tensor.itemsize > 1
        if is_wide and not values.is_missing(tensor) and 0 not in tensor.stride():
            tensor.nan_to_num_(1.0, 1.0, -1e4)


def _fill_for(given: Arguments, plan: Plan, compute: Any) -> tuple[Number | None, bool]:
    """Find one number for all of the results, and whether it is their true value."""
    op, args = given.op, given.args
    outputs: list[New | Tensor] = [*plan.new, *given.written]
    if op.short in ("normal_", "uniform_"):  # the mean, or a loop that rejects outliers never ends
        first, second = args[1] if len(args) > 1 else 0.0, args[2] if len(args) > 2 else 1.0
        return first if op.short == "normal_" else (first + second) / 2, False
    if op.short == "_foreach_zero_":
        return 0, True
    if len(outputs) != 1 or op.is_foreach or op.is_random:
        return None, False
    is_exact = not given.is_stand_in and all(each.numel() == 1 for each in given.present)
    if not is_exact and is_float(outputs[0].dtype):
        return None, False
    if op.is_pointwise or op.short in _UNIFORM:
        few: list[Any] = [[] if at in op.size_arguments else each for at, each in enumerate(args)]
        named = {name: map_tensors(values.number_for, each) for name, each in given.kwargs.items()}
        return compute(*map_tensors(values.number_for, few), **named).item(), is_exact
    if op.short in (*_KEEPING_THE_NUMBER, "sum") and values.is_missing(args[0]):
        count = args[0].numel() // max(1, math.prod(outputs[0].shape)) if op.short == "sum" else 1
        wide = values.number_for(args[0]).to(outputs[0].dtype)
        return (wide * count if count > 1 else wide).item(), is_exact
    return None, False


def picks_by_value(given: Arguments) -> bool:
    """Whether it picks by scores, where equal stand-ins would always give the first."""
    return given.op.short in _PICKING and is_float(given.args[0].dtype)


def _picks(given: Arguments, new: New) -> Tensor:
    """Take each choice in turn, so that a router is balanced, or else always the first ones."""
    scores, at, short = given.args[0], _PICKING[given.op.short], given.op.short
    usual = -1 if short in ("topk", "sort", "multinomial") else None
    dim: Any = given.args[at] if at < len(given.args) else given.kwargs.get("dim", usual)
    picked = torch.empty_strided(new.shape, new.strides, dtype=new.dtype, device=CPU)
    rows = picked.movedim(dim, -1) if usual and picked.ndim else picked.unsqueeze(-1)
    choices = scores.numel() if dim is None or not scores.ndim else scores.shape[dim]
    each = rows.shape[-1]
    step = (1 if short == "sort" else each) * values.options.is_routing_balanced
    firsts = torch.arange(math.prod(rows.shape[:-1]), device=CPU).view(*rows.shape[:-1], 1) * step
    rows.copy_((firsts + torch.arange(each, device=CPU)) % max(1, choices))
    values.spoil(picked)
    return picked


def _check_dtypes(given: Arguments) -> None:
    """Refuse a product of two dtypes, which meta kernels let through."""
    short = given.op.short
    if short == "convolution" or (short in workspaces.PRODUCTS and short != "_scaled_mm"):
        tensors = [each for each in given.args if isinstance(each, Tensor)]
        operands = tensors[-2:] if "dtype" in given.op.name else tensors
        if len(dtypes := dict.fromkeys(each.dtype for each in operands)) > 1:
            raise RuntimeError(
                f"expected the inputs of {short} to have the same dtype, but got "
                f"{' and '.join(map(str, dtypes))}. Called at {where()}."
            )
