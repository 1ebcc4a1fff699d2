"""Do sharded values equal the single-process ones, and do replicas agree?"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.testing._comparison import default_tolerances

from harness.checks.pieces import assemble, gathered, pieces_of
from harness.rank import runtime
from harness.text import indent, name_ranks, ranks_by_value, shorten

_MAX_LISTED = 10


def assert_matches(
    actual: object, expected: object, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Fail unless ``actual`` has the values, shape and dtype of ``expected``, on whatever devices.

    Both may be tensors, DTensors, ShardedTensors, numbers, modules, optimizers or containers of
    those. All ranks must call it if either is sharded. The tolerances default to those of
    ``torch.testing.assert_close``, and NaN equals NaN.
    """
    __tracebackhide__ = True
    # Gather first: a rank that raised half way would leave its peers in a collective.
    ours = {path: _whole(leaf) for path, leaf in _leaves(actual)}
    theirs = {path: _whole(leaf) for path, leaf in _leaves(expected)}
    _require_something("assert_matches", [*ours.values(), *theirs.values()])
    if problems := _differences(ours, theirs, rtol, atol):
        raise AssertionError(f"actual does not match expected:\n{problems}")


def assert_replicated(obj: object) -> None:
    """Fail unless ``obj`` is exactly the same on every rank. All ranks must call it.

    A module stands for its parameters and buffers, and a DTensor for its local tensor.
    """
    __tracebackhide__ = True
    first, *others = from_every_rank({path: _local(leaf) for path, leaf in _leaves(obj)})
    _require_something("assert_replicated", [v for each in (first, *others) for v in each.values()])
    problems = {rank: _differences(each, first, 0, 0) for rank, each in enumerate(others, start=1)}
    report = [
        f"{name_ranks(ranks)} (actual) against rank 0 (expected):\n{text}"
        for text, ranks in ranks_by_value(problems).items()
        if text
    ]
    if report:
        raise AssertionError("the ranks do not hold the same value.\n" + "\n".join(report))


@dataclasses.dataclass(frozen=True)
class _Empty:
    """A leaf for a container with nothing in it, so that it differs from a missing one."""

    kind: str


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    children: dict[str, Any]
    if isinstance(value, nn.Module):
        named = (*value.named_parameters(), *value.named_buffers())
        children = {f".{name}": tensor for name, tensor in named}
    elif isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        children = {f".{name}": part for name, part in value.state_dict().items()}
    elif isinstance(value, Mapping):
        children = {f"[{key!r}]": entry for key, entry in value.items()}
    elif isinstance(value, list | tuple | Iterator) or _is_nested(value):
        children = {f"[{index}]": entry for index, entry in enumerate(value)}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = {f".{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)}
    else:
        yield path.lstrip("."), value
        return
    if not children:
        yield path.lstrip("."), _Empty("mapping" if isinstance(value, Mapping) else "sequence")
    for step, child in children.items():
        yield from _leaves(child, path + step)


def _is_nested(value: object) -> bool:
    with torch._C.DisableTorchFunctionSubclass():  # ShardedTensor refuses the attribute
        return isinstance(value, torch.Tensor) and value.is_nested


def _require_something(check: str, leaves: list[Any]) -> None:
    __tracebackhide__ = True
    if all(leaf is None or isinstance(leaf, _Empty) for leaf in leaves):
        raise AssertionError(
            f"{check} was given only None or empty containers, so it compared nothing. "
            "For a gradient, run backward first."
        )


def _local(leaf: Any) -> Any:
    if isinstance(leaf, ShardedTensor):
        raise TypeError("a ShardedTensor differs by rank by design. Use assert_matches.")
    if isinstance(leaf, DTensor):
        leaf = leaf.to_local()
    return _plain(leaf)


def _whole(leaf: Any) -> Any:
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


def _plain(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf.copy())
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.is_meta:
        raise AssertionError("a tensor on the meta device has no values to compare.")
    if isinstance(leaf, AsyncCollectiveTensor):
        leaf = leaf.wait()
    return leaf.detach().cpu()


def _assemble(sharded: ShardedTensor) -> torch.Tensor:
    everyone: list[Any] = [None] * dist.get_world_size(sharded._process_group)
    if len(everyone) == dist.get_world_size():
        everyone = from_every_rank(pieces_of(sharded))
    else:
        dist.all_gather_object(everyone, pieces_of(sharded), group=sharded._process_group)
    pieces = [piece for own in everyone for piece in own]
    whole = assemble(pieces).value
    if sum(piece.values.numel() for piece in pieces) > whole.numel():
        raise AssertionError("the shards of this ShardedTensor overlap.")
    return whole


def from_every_rank(value: Any) -> list[Any]:
    if (rank := runtime.current()) is not None:
        return rank.world.gather(value)
    if not dist.is_initialized():
        raise RuntimeError(
            "this check compares ranks, and this process is not one. Call it in a test "
            "marked with @pytest.mark.ranks, or in a function given to harness.run."
        )
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def _differences(
    actual: dict[str, Any], expected: dict[str, Any], rtol: float | None, atol: float | None
) -> str:
    problems = []
    for path in {**expected, **actual}:
        if path not in actual or path not in expected:
            problem = f"only in {'actual' if path in actual else 'expected'}"
        else:
            problem = _difference(actual[path], expected[path], rtol, atol)
        if problem:
            problems.append(f"{path or 'the value'}: {problem}")
    if len(problems) > _MAX_LISTED:
        problems[_MAX_LISTED:] = [f"and {len(problems) - _MAX_LISTED} more"]
    return indent("\n".join(problems))


def _difference(actual: Any, expected: Any, rtol: float | None, atol: float | None) -> str:
    numbers = int | float | complex
    if isinstance(actual, torch.Tensor) and _holds_poison(actual):
        return f"{_show_both(actual, expected)}; these NaNs come from uninitialised memory"
    tensor, number = (actual, expected) if isinstance(actual, torch.Tensor) else (expected, actual)
    if isinstance(tensor, torch.Tensor) and tensor.ndim == 0 and isinstance(number, numbers):
        usual = default_tolerances(tensor)
        actual, expected = (side.item() if side is tensor else side for side in (actual, expected))
    elif isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        if actual.shape != expected.shape:
            return f"shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
        if actual.dtype != expected.dtype:
            return f"dtype {actual.dtype}, expected {expected.dtype}"
        usual = default_tolerances(actual)
    elif isinstance(actual, float | complex) and isinstance(expected, numbers):
        usual = default_tolerances(torch.float32)  # most come from .item()
    else:
        is_mixed = isinstance(actual, torch.Tensor) or isinstance(expected, torch.Tensor)
        if not (is_mixed or actual != expected):
            return ""
        if type(actual) is type(expected) and _has_no_equality(type(actual)):
            return f"a {type(actual).__name__} has no ==, so pass its vars() or its state_dict()"
        return _show_both(actual, expected)
    try:
        torch.testing.assert_close(
            actual,
            expected,
            rtol=usual[0] if rtol is None else rtol,
            atol=usual[1] if atol is None else atol,
            equal_nan=True,
            check_dtype=False,
        )
    except AssertionError as error:
        details = "\n".join(filter(None, str(error).splitlines()[1:]))
        return f"{_show_both(actual, expected)}\n{indent(details)}"
    return ""


def _has_no_equality(kind: Any) -> bool:
    return kind.__eq__ is object.__eq__ and kind.__repr__ is object.__repr__


def _holds_poison(tensor: torch.Tensor) -> bool:
    """New sim memory is a NaN with every bit set, which arithmetic passes on but never makes."""
    bits = {torch.float32: torch.int32, torch.float64: torch.int64}.get(tensor.dtype)
    if bits is None or tensor.layout is not torch.strided or not hasattr(torch, "sim"):
        return False
    return bool((tensor.resolve_neg().view(bits) == -1).any())


def _show_both(actual: object, expected: object) -> str:
    shown = (shorten(" ".join(repr(side).split()), 200) for side in (actual, expected))
    return "{}, expected {}".format(*shown)
