"""Do sharded values equal the single-process ones, and do replicas agree?"""

import warnings
from collections.abc import KeysView, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from harness import devices, stand_ins
from harness._compat.sharded import ShardedTensor, group_of
from harness._compat.tensors import default_tolerances
from harness._util.text import indent, name_ranks, ranks_by_value, shorten
from harness.checks import vacuous, walk
from harness.checks.pieces import assemble, gathered, pieces_of, readable
from harness.checks.walk import attributes
from harness.errors import ToleranceWarning
from harness.rank import runtime

Value = TypeVar("Value")
Leaves = dict[str, walk.Leaf]

_MAX_LISTED = 10


def assert_matches(
    actual: object, expected: object, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Fail unless ``actual`` has the values, shape and dtype of ``expected``, on whatever devices.

    Both may be tensors, DTensors, ShardedTensors, numbers, modules, optimizers, or containers and
    objects that hold those. All ranks must call it if either is sharded. The tolerances default to
    those of ``torch.testing.assert_close``, and NaN equals NaN. Tiny values that differ, and
    pass only because the tolerance is as large as they are, fail or warn.
    """
    __tracebackhide__ = True
    # Gather first: a rank that raised half way would leave its peers in a collective.
    ours, theirs = walk.leaves(actual, _whole), walk.leaves(expected, _whole)
    comparison = _Comparison(rtol, atol)
    if problems := comparison.differences(ours, theirs):
        raise AssertionError(f"actual does not match expected:\n{problems}")
    _require_something("assert_matches", ours, theirs)
    wrong, doubtful = vacuous.hidden_by_tolerance(comparison.passed)
    if wrong:
        raise AssertionError(
            "actual does not match expected, though the default tolerance is as large as the "
            f"values: {_describe(wrong)}. That is more than the rounding of the other values. If "
            "it is noise all the same, pass atol, or compare with zeros."
        )
    if doubtful:
        warnings.warn(
            "assert_matches passed only because its tolerance is as large as the values: "
            f"{_describe(doubtful)}. Pass a tolerance far below the values, such as atol=0, or "
            "compare with zeros if they are only rounding noise.",
            ToleranceWarning,
            stacklevel=2,
        )


def assert_replicated(obj: object) -> None:
    """Fail unless ``obj`` is exactly the same on every rank. All ranks must call it.

    A module stands for its parameters, buffers and extra state, and a DTensor for its local tensor.
    """
    __tracebackhide__ = True
    first, *others = from_every_rank(walk.leaves(obj, _local))
    problems = {
        rank: _Comparison(0, 0).differences(each, first)
        for rank, each in enumerate(others, start=1)
    }
    report = [
        f"{name_ranks(ranks)} (actual) against rank 0 (expected):\n{text}"
        for text, ranks in ranks_by_value(problems).items()
        if text
    ]
    if report:
        raise AssertionError("the ranks do not hold the same value.\n" + "\n".join(report))
    _require_something("assert_replicated", first, *others)


def _require_something(check: str, first: Leaves, *others: Leaves) -> None:
    __tracebackhide__ = True
    shared = [leaf for key, leaf in first.items() if all(key in other for other in others)]
    if reason := vacuous.why_nothing(shared):
        raise AssertionError(
            f"{check} was given {reason}, so it compared nothing. "
            "With nothing to compare it cannot pass. For a gradient, run backward first."
        )


def _describe(hidden: Sequence[vacuous.Passed]) -> str:
    return "; ".join(
        f"{each.path} is at most {vacuous.largest(each.expected):.3g}, and differs under "
        f"atol={each.atol:g} and rtol={each.rtol:g}"
        for each in hidden[:3]
    )


def _local(leaf: object) -> object:
    if isinstance(leaf, ShardedTensor):
        raise TypeError("a ShardedTensor differs by rank by design. Use assert_matches.")
    if isinstance(leaf, DTensor):
        leaf = leaf.to_local()
    return _plain(leaf)


def _whole(leaf: object) -> object:
    if isinstance(leaf, DTensor):
        mesh = leaf.device_mesh
        if mesh.get_coordinate() is None:
            raise ValueError(
                f"rank {dist.get_rank()} is outside this DTensor's mesh and holds none of it. "
                "Call assert_matches on the mesh's ranks only."
            )
        leaf = gathered(leaf)
    elif isinstance(leaf, ShardedTensor):
        leaf = _assemble(leaf)
    return _plain(leaf)


def _plain(leaf: object) -> object:
    if isinstance(leaf, np.ndarray):
        stand_ins.refuse("this check", leaf)
    leaf = walk.without_numpy(leaf)
    if isinstance(leaf, KeysView):  # which cannot be pickled
        return set(leaf)
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return readable(leaf).cpu()


def _assemble(sharded: ShardedTensor) -> torch.Tensor:
    pieces = [p for own in from_every_rank(pieces_of(sharded), group_of(sharded)) for p in own]
    whole = assemble(pieces).value
    if sum(piece.values.numel() for piece in pieces) > whole.numel():
        raise AssertionError("the shards of this ShardedTensor overlap.")
    return whole


def from_every_rank(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    rank = runtime.current()
    if rank is not None and (group is None or dist.get_world_size(group) == dist.get_world_size()):
        return rank.world.gather(value)
    if not dist.is_initialized():
        raise RuntimeError(
            "this check compares ranks, and this process is not one. Call it in a test "
            "marked with @pytest.mark.ranks, or in a function given to harness.run."
        )
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, value, group=group)
    return everyone


class _Comparison:
    """Compares leaves in pairs for one assertion, and keeps those that passed under a tolerance."""

    def __init__(self, rtol: float | None, atol: float | None) -> None:
        self._rtol, self._atol = rtol, atol
        self.passed: list[vacuous.Passed] = []

    def differences(self, actual: Leaves, expected: Leaves) -> str:
        __tracebackhide__ = True
        stand_ins.refuse(
            "this check", *(leaf.value for side in (actual, expected) for leaf in side.values())
        )
        problems = []
        for key, leaf in {**expected, **actual}.items():
            path = leaf.path.lstrip(".") or "the value"
            if key in actual and key in expected:
                problem = self._difference(path, actual[key].value, expected[key].value)
            else:
                side = "actual" if key in actual else "expected"
                problem = "" if leaf.is_optional else f"only in {side}"
            if problem:
                problems.append(f"{path}: {problem}")
        if len(problems) > _MAX_LISTED:
            problems[_MAX_LISTED:] = [f"and {len(problems) - _MAX_LISTED} more"]
        return indent("\n".join(problems))

    def _difference(self, path: str, actual: Any, expected: Any) -> str:
        numbers, sides = (int, float, complex), (actual, expected)
        if type(actual) is type(expected) and type(actual) in (int, str):  # common, and quick
            return _inequality(actual, expected)
        if any(
            isinstance(side, torch.Tensor) and devices.current().is_uninitialised(side)
            for side in sides
        ):
            return f"{_show_both(actual, expected)}; these NaNs come from uninitialised memory"
        tensor, number = sides if isinstance(actual, torch.Tensor) else sides[::-1]
        if isinstance(tensor, torch.Tensor) and tensor.ndim == 0 and isinstance(number, numbers):
            usual = default_tolerances(tensor)
            actual, expected = (side.item() if side is tensor else side for side in sides)
        elif isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
            if actual.shape != expected.shape:
                return f"shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
            if actual.dtype != expected.dtype:
                return f"dtype {actual.dtype}, expected {expected.dtype}"
            usual = default_tolerances(actual)
        elif isinstance(actual, float | complex) and isinstance(expected, numbers):
            usual = default_tolerances(torch.float32)  # most come from .item()
        else:
            return _inequality(actual, expected)
        rtol = usual[0] if self._rtol is None else self._rtol
        atol = usual[1] if self._atol is None else self._atol
        try:
            torch.testing.assert_close(
                *(int(side) if isinstance(side, bool) else side for side in (actual, expected)),
                rtol=rtol,
                atol=atol,
                equal_nan=True,
                check_dtype=False,
            )
        except AssertionError as error:
            details = "\n".join(filter(None, str(error).splitlines()[1:]))
            return f"{_show_both(actual, expected)}\n{indent(details)}"
        if rtol or atol:
            is_chosen = self._atol is not None or rtol >= 1
            self.passed.append(
                vacuous.Passed(path, actual, expected, rtol, atol, usual[0], is_chosen)
            )
        return ""


def _inequality(actual: object, expected: object) -> str:
    is_mixed = isinstance(actual, torch.Tensor) or isinstance(expected, torch.Tensor)
    if not is_mixed and (actual is expected or actual == expected):
        return ""
    kind: Any = type(actual)
    is_opaque = kind.__repr__ is object.__repr__ and not attributes.has_equality(actual)
    if kind is type(expected) and is_opaque:
        return f"a {kind.__name__} has no ==, so pass its vars() or its state_dict()"
    return _show_both(actual, expected)


def _show_both(actual: object, expected: object) -> str:
    shown = (shorten(" ".join(repr(side).split()), 200) for side in (actual, expected))
    return "{}, expected {}".format(*shown)
