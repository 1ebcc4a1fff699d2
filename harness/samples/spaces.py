"""A set of calls, and choosing one from it. Hypothesis or a seeded generator makes the choices."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch

from harness.samples.collective_call import CollectiveCall, Shape
from harness.samples.forms import FORMS, Form
from harness.samples.layouts import LAYOUTS

Option = TypeVar("Option")

# What both gloo and NCCL take.
PORTABLE_DTYPES = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool, torch.complex64),
)
PORTABLE_NAMES = tuple(name for name in FORMS if name != "all_gather_coalesced")
PORTABLE_OPS = ("sum", "max", "min", "product", "avg")
REAL_ON_NCCL = ("reduce_scatter", "gather")  # the names that it refuses complex numbers for
WIDE_UNSIGNED = (torch.uint64, torch.uint32, torch.uint16)  # which NCCL lacks
# Zero is rare, or most examples would be empty, and those show the least.
_SIDES = (*(1, 2, 3, 4, 5, 7) * 3, 0)
_DIMS = (1, 1, 2, 2, 2, 3, 4, 0)
_SEEDS = range(1000)


class Choose(Protocol):
    def __call__(self, options: Sequence[Option], /) -> Option:
        """One of the options, of which the first is the simplest."""


@dataclasses.dataclass(frozen=True)
class Space:
    """The calls of one collective that may be drawn. Each field lists the choices."""

    name: str
    world_size: int
    dtypes: Sequence[torch.dtype] = PORTABLE_DTYPES
    ops: Sequence[str] = PORTABLE_OPS
    sums_bools: bool = False  # gloo gets that wrong
    dims: Sequence[int] = _DIMS
    sides: Sequence[int] = _SIDES
    layouts: Sequence[str] = LAYOUTS
    subgroup: Sequence[bool] = (False, True)
    any_root: bool = True
    uneven: Sequence[bool] = (False, True)
    async_op: Sequence[bool] = (False, True)
    requires_grad: Sequence[bool] = (False,)
    exact: Sequence[bool] = (True,)
    nan: Sequence[bool] = (False,)
    infinity: Sequence[bool] = (False,)

    @property
    def form(self) -> Form:
        return FORMS[self.name]

    @property
    def smallest_group(self) -> int:
        return 2 if self.form.routes in ("one", "many") else 1

    @functools.cached_property
    def kinds(self) -> dict[torch.dtype, list[str]]:
        """The dtypes that can be chosen, each with the ops that are defined for it."""
        if not self.form.reduces:
            return {dtype: ["sum"] for dtype in self.dtypes}
        ops = {d: [op for op in self.ops if self._is_defined(op, d)] for d in self.dtypes}
        return {dtype: own for dtype, own in ops.items() if own}

    def choose(self, choose: Choose) -> CollectiveCall:
        form = self.form
        ranks = tuple(range(self.world_size))
        if self.world_size > self.smallest_group and choose(self.subgroup):
            ranks = choose_subgroup(choose, self.world_size, self.smallest_group)
        size = len(ranks)
        given: dict[str, Any] = {"routes": _choose_routes(choose, form, size)}
        if not form.objects:
            given["async_op"] = choose(self.async_op)
        if self.any_root and (form.root or form.takes == "nothing"):
            given["root"] = choose(range(size))
        if form.takes == "nothing":
            return CollectiveCall(self.name, ranks, **given)
        if not form.objects:
            given |= self._choose_values(choose)
        shape = self._choose_shape(choose)
        if form.coalesced:
            count = choose((0, 1, 2, 2))
            given["more_shapes"] = tuple(self._choose_shape(choose) for _ in range(count))
        if bool(form.uneven and shape) and choose(self.uneven):
            given["splits"] = self._choose_splits(choose, size)
            shape = (1, *shape[1:])
        return CollectiveCall(self.name, ranks, shape, seed=choose(_SEEDS), **given)

    def _is_defined(self, op: str, dtype: torch.dtype) -> bool:
        if dtype in WIDE_UNSIGNED:  # neither backend reduces these
            return False
        if op in ("band", "bor", "bxor"):
            return not (dtype.is_floating_point or dtype.is_complex)
        if dtype.is_complex:
            return op in ("sum", "avg")
        if op in ("avg", "premul_sum"):
            return dtype.is_floating_point
        if dtype.is_floating_point and dtype.itemsize == 1:  # torch has no arithmetic for these
            return False
        return dtype is not torch.bool or op != "sum" or self.sums_bools

    def _choose_values(self, choose: Choose) -> dict[str, object]:
        dtype = choose(list(self.kinds))
        given = {"dtype": dtype, "op": choose(self.kinds[dtype]), "layout": choose(self.layouts)}
        if dtype.is_floating_point and dtype.itemsize > 1:
            given["requires_grad"] = choose(self.requires_grad)
            # Arbitrary values can tie for the maximum, and then no one gradient is right.
            if not (given["requires_grad"] and given["op"] in ("min", "max")):
                given["exact"] = choose(self.exact)
            if not given["requires_grad"]:
                given |= {"nan": choose(self.nan), "infinity": choose(self.infinity)}
        return given

    def _choose_shape(self, choose: Choose) -> Shape:
        dims = choose(self.dims)
        # Many dimensions get short sides, which keeps a failing example small enough to read.
        sides = [side for side in self.sides if side < 4] if dims > 2 else ()
        return tuple(choose(sides or self.sides) for _ in range(dims))

    def _choose_splits(self, choose: Choose, size: int) -> tuple[tuple[int, ...], ...]:
        def row() -> tuple[int, ...]:
            rows = (1, 0, 2, 3) if 1 in self.sides else self.sides
            return tuple(choose(rows) for _ in range(size))

        if self.form.uneven == "sender":
            return tuple((count,) * size for count in row())
        if self.form.uneven == "receiver":
            return (row(),) * size
        return tuple(row() for _ in range(size))


def choose_subgroup(choose: Choose, world_size: int, smallest: int) -> tuple[int, ...]:
    """Some of the ranks but not all. The simplest choice drops rank 0, where bugs hide."""
    ranks = list(range(world_size))
    for _ in range(choose(range(1, world_size - smallest + 1))):
        del ranks[choose([0, *range(len(ranks))])]
    return tuple(ranks)


def _choose_routes(choose: Choose, form: Form, size: int) -> tuple[tuple[int, int], ...]:
    if form.routes == "permutation":
        unused = [*range(1, size), 0]
        return tuple((src, unused.pop(choose(range(len(unused))))) for src in range(size))
    if not form.routes:
        return ()
    pairs = [(src, dst) for src in range(size) for dst in range(size) if src != dst]
    if form.routes == "one":
        return (choose(pairs),)
    # NCCL needs every member in a group's first batch, so a ring comes first.
    ring = [(src, (src + 1) % size) for src in range(size)]
    return (*ring, *(choose(pairs) for _ in range(choose(range(3)))))
