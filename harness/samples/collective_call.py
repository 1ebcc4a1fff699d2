"""``CollectiveCall``: a recipe for one collective, short enough to read and paste."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness import reference
from harness._compat.eager import premul_sum
from harness._util.text import ShownAsCode
from harness.samples import numbers
from harness.samples.forms import FORMS, OPS, Form, canonical
from harness.samples.layouts import check_layout

Shape = tuple[int, ...]
PREMUL_FACTOR = 0.5


@dataclasses.dataclass(frozen=True, repr=False)
class CollectiveCall(ShownAsCode):
    """One collective and its inputs on every member. Its repr is the code that makes it."""

    name: str
    """The function in ``harness.reference``."""
    ranks: tuple[int, ...]
    """The group's members, by global rank, in rising order."""
    shape: Shape = (1,)
    """The shape of one piece: what one member gives to, or gets from, one other."""
    dtype: torch.dtype = torch.float32
    """The dtype of every tensor."""
    op: str = "sum"
    """The reduce op's name, in lower case. ``premul_sum`` has the factor 0.5."""
    root: int = 0
    """``src`` or ``dst``, as a group rank."""
    splits: tuple[tuple[int, ...], ...] | None = None
    """If pieces are uneven, ``splits[s][r]`` is dim 0 of the one from group rank s to r."""
    routes: tuple[tuple[int, int], ...] = ()
    """The ``(src, dst)`` group ranks of each point-to-point message."""
    more_shapes: tuple[Shape, ...] = ()
    """The shapes of the further tensors of a coalesced call."""
    layout: str = "contiguous"
    """How the inputs and the output gradients lie in memory."""
    async_op: bool = False
    """Whether to make the call asynchronously."""
    requires_grad: bool = False
    """Whether to check the gradient too."""
    exact: bool = True
    """False takes arbitrary floats, whose sums round."""
    nan: bool = False
    """Whether some elements are NaN."""
    infinity: bool = False
    """Whether some elements are infinite."""
    seed: int = 0
    """Chooses the values. With 0 they count 1, 2, 3, ... from one rank on to the next. An odd
    one fills the dtype's width, and gives floats fractions."""

    def __post_init__(self) -> None:
        vars(self)["name"] = canonical(self.name)
        for name in ("ranks", "shape", "splits", "routes", "more_shapes"):
            vars(self)[name] = _frozen(getattr(self, name))
        check_layout(self.layout)
        size, form = len(self.ranks), self.form
        if not self.ranks or list(self.ranks) != sorted(set(self.ranks)) or self.ranks[0] < 0:
            raise ValueError(f"ranks={self.ranks} must be global ranks, in rising order.")
        if self.op not in OPS:
            raise ValueError(f"unknown op {self.op!r}: choose from {', '.join(OPS)}.")
        if not all(0 <= end < size for end in (self.root, *sum(self.routes, ()))):
            raise ValueError(f"root and routes take group ranks, from 0 to {size - 1}.")
        if bool(self.routes) != bool(form.routes):
            raise ValueError(f"{self.name} takes {'' if form.routes else 'no '}routes.")
        is_square = self.splits is None or [len(row) for row in self.splits] == [size] * size
        if not is_square or (self.splits and not (form.uneven and self.shape)):
            raise ValueError(
                f"splits needs {size} rows of {size} sizes, a shape with a dim 0, and a "
                "collective whose pieces may be uneven."
            )

    @property
    def form(self) -> Form:
        """:meta private:"""
        return FORMS[self.name]

    @property
    def reduce_op(self) -> Any:
        """``op`` as a ``ReduceOp``."""
        if self.op == "premul_sum":
            return premul_sum(PREMUL_FACTOR)
        return getattr(dist.ReduceOp, self.op.upper())

    def inputs(self) -> list[Any]:
        """Each member's input, as contiguous CPU tensors, in the form that the reference takes."""
        return [self._filled(self._blank(member), member) for member in range(len(self.ranks))]

    def outputs(self, inputs_by_rank: Sequence[object] | None = None) -> list[Any]:
        """Each member's output by the reference, from ``inputs()`` unless others are given."""
        form, options = self.form, list[object]()
        if form.root:
            options.append(self.root)
        if form.reduces:
            options.append(self.reduce_op)
        if form.takes == "joined" and self.splits:
            options.append(self.splits)
        if form.routes == "one":
            options += self.routes[0]
        elif form.routes == "many":
            options.append(self.routes)
        elif form.routes:
            options.append([dst for _, dst in sorted(self.routes)])
        inputs = self.inputs() if inputs_by_rank is None else inputs_by_rank
        if form.takes == "nothing":
            return list(inputs)
        return list(getattr(reference, self.name)(inputs, *options))

    def split_sizes(self, member: int) -> tuple[list[int], list[int]]:
        """The rows that this group rank sends to each member, and those that it receives."""
        size = len(self.ranks)
        splits = self.splits or [[(*self.shape, 1)[0]] * size] * size
        return list(splits[member]), [row[member] for row in splits]

    def _blank(self, member: int) -> object:
        """The member's input, with a ``torch.Size`` in place of each tensor."""
        form, sent = self.form, self.split_sizes(member)[0]

        def one(shape: Shape) -> object:
            rows = sent if self.splits else [(*shape, 1)[0]] * len(sent)
            pieces = [torch.Size((count, *shape[1:]) if shape else ()) for count in rows]
            if form.takes == "joined":
                return torch.Size((sum(rows), *shape[1:]))
            if form.takes == "routed":
                return [torch.Size(shape) for src, _ in self.routes if src == member]
            return {"one": pieces[0], "each": pieces, "nothing": None}[form.takes]

        return [*map(one, (self.shape, *self.more_shapes))] if form.coalesced else one(self.shape)

    def _filled(self, blank: Any, member: int) -> object:
        shapes = blank if isinstance(blank, list) else [] if blank is None else [blank]
        counts = [math.prod(shape) for shape in shapes]
        # Uneven inputs leave room for the largest, so that no two ranks' values overlap.
        room = max(map(sum, self.splits)) * math.prod(self.shape[1:]) if self.splits else 0
        values = _values(self, max(sum(counts), room), member)
        parts = values[: sum(counts)].clone().split_with_sizes(counts)
        items: list[Any] = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        if self.form.objects:  # whose pickles differ in length, which torch has to handle
            items = [{"from": "é" * member, "values": item.tolist()} for item in items]
        return items if isinstance(blank, list) else next(iter(items), None)


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value


@functools.lru_cache(maxsize=64)
def _values(call: CollectiveCall, count: int, member: int) -> Tensor:
    make: Callable[..., Tensor] = numbers.wide_addends if call.seed % 2 else numbers.addends
    make = numbers.factors if call.op == "product" else make
    values = (make if call.exact else numbers.arbitrary)(
        count, call.dtype, call.seed, member, len(call.ranks)
    )
    return numbers.with_specials(values, call.seed, member, call.nan, call.infinity)
