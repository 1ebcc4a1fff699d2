"""Running an op whole and sharded, and comparing what comes out."""

import contextlib
import dis
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from harness import seeds
from harness._util.callers import TORCH_ROOT
from harness._util.text import shorten
from harness.checks import differences, walk
from harness.checks.distributing import distribute
from harness.checks.pieces import BadSharding, Piece, assemble, pieces_of
from harness.checks.precision import RoundingWatcher
from harness.rank.world import World

Op = Callable[..., object]
Layout = tuple[tuple[Placement, ...] | None, ...]  # one entry for each input

_NUDGE = 1e-5  # large enough to survive a cast to float32


class ExpectedResults:
    """An op's single-process results, by label, and how far rounding may move each.

    ``check_op`` makes one on every rank, and compares each layout's results with it.
    """

    def __init__(
        self, world: World, whole_op: Op, inputs: list[Any], precision: torch.dtype | None
    ) -> None:
        self._world = world
        self._inputs = inputs
        self._devices = world.gather(str(world.device))
        self._dtypes: dict[str, set[torch.dtype]] = {}  # that each result was rounded in
        self._values: dict[str, Any] = {}
        with RoundingWatcher() as watcher:
            results = self._run_whole(whole_op, lambda x: x.clone())
        for label, value in results.items():
            if isinstance(value, Tensor):
                rounded_in = self._rounded_in(value, watcher)
                self._dtypes[label] = rounded_in | {precision} if precision else rounded_in
                value = value.to_dense().clone()  # it may be a buffer that later runs write to
            self._values[label] = value
        self._require_something()
        self._noise = self._sensitivity(whole_op)

    def _rounded_in(self, result: Tensor, watcher: RoundingWatcher) -> set[torch.dtype]:
        if (followed := watcher.dtypes_of(result)) is not None:
            return followed
        if watcher.in_numbers and not result.ndim:
            return watcher.in_numbers
        # A compiled kernel or NumPy made it, from any of the inputs.
        inputs = filter(differences.is_inexact, walk.tensors_of(self._inputs))
        return watcher.seen | {each.dtype for each in inputs}

    def _require_something(self) -> None:
        __tracebackhide__ = True
        outputs = [
            value
            for label, value in self._values.items()
            if isinstance(value, Tensor) and label.startswith("output")
        ]
        if not outputs:
            raise AssertionError(
                "the op returned no tensor or number, so check_op has nothing to compare."
            )
        filled = [value for value in outputs if value.numel()]
        if filled and all(value.isnan().all() for value in filled):
            raise AssertionError(
                "the op's output on the full tensors is all NaN, so check_op has nothing to "
                "compare: a wrong result would be NaN too. Give it inputs in the op's domain."
            )

    def without_finite_values(self) -> list[str]:
        """The outputs and gradients in which a wrong factor or term could not show."""
        return [
            label
            for label, value in self._values.items()
            if isinstance(value, Tensor) and value.numel() and not value.isfinite().any()
            # A mask of -inf, or a scalar's "no limit", is an ordinary result beside others.
            if not label.endswith("afterwards") and (value.isnan().all() or self._is_alone(label))
        ]

    def _is_alone(self, label: str) -> bool:
        return [each for each in self._values if each.startswith("output")] == [label]

    def run_sharded(
        self, fn: Op, mesh: DeviceMesh, layout: Layout
    ) -> tuple[dict[str, object], str]:
        """This rank's pieces of each result, and the reason if torch refused to go on."""
        __tracebackhide__ = True
        leaves = [
            _fresh(x) if own is None else distribute(x, mesh, own).requires_grad_(x.requires_grad)
            for x, own in zip(self._inputs, layout, strict=True)
        ]
        held = {}
        try:
            for label, value in self._results(fn, leaves):
                held[label] = pieces_of(value) if isinstance(value, Tensor) else value
        except Exception as error:
            if not _is_refusal(error):
                raise
            return held, shorten(" ".join(f"{type(error).__name__}: {error}".split()), 300)
        return held, ""

    def compare(self, by_rank: list[dict[str, object]], is_whole: bool) -> list[str]:
        problems = []
        for label in dict.fromkeys(itertools.chain(self._values, *by_rank)):
            held = [own[label] for own in by_rank if label in own]
            if label not in self._values:
                problems.append(f"{label}: the unsharded op has none")
            elif len(held) == len(by_rank):
                problems += [f"{label}: {line}" for line in self._differences(label, held)]
            elif is_whole:
                problems.append(f"{label}: missing")
        return problems

    def _differences(self, label: str, held: list[Any]) -> list[str]:
        wanted = self._values[label]
        if not (isinstance(wanted, Tensor) and all(isinstance(own, list) for own in held)):
            is_same = not isinstance(wanted, Tensor) and all(own == wanted for own in held)
            return [] if is_same else [f"it is not {shorten(repr(wanted), 200)}"]
        pieces: list[Piece] = [piece for own in held for piece in own]
        for piece in pieces:
            home = "cpu" if wanted.device.type == "cpu" else self._devices[piece.rank]
            if piece.device != home:
                return [f"rank {piece.rank} has it on {piece.device}, expected {home}"]
        try:
            whole = assemble(pieces)
        except BadSharding as error:
            return [str(error)]
        if whole.value.dtype != wanted.dtype:
            return [f"its dtype is {whole.value.dtype}, expected {wanted.dtype}"]
        tolerance: Tensor | float = 0
        if differences.is_inexact(wanted):
            dtype = differences.coarsest({wanted.dtype, *self._dtypes[label]})
            scale = differences.scale_of(wanted.cpu(), dtype) + self._noise.get(label, 0)
            tolerance = 4 * differences.rounding_error(dtype) * scale
        return differences.describe(whole, wanted.cpu(), tolerance, len(held))

    def _run_whole(self, fn: Op, convert: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        leaves = [
            convert(x.detach()).requires_grad_(x.requires_grad)
            if isinstance(x, Tensor)
            else _fresh(x)
            for x in self._inputs
        ]
        results = self._results(fn, leaves)
        return {k: v.detach() if isinstance(v, Tensor) else v for k, v in results}

    def _sensitivity(self, whole_op: Op) -> dict[str, Tensor]:
        """How far each result moves when the inputs do, which shows where terms cancel."""

        def nudged(direction: int, size: float) -> dict[str, Any]:
            generator = torch.Generator().manual_seed(direction)

            def convert(x: Tensor) -> Tensor:
                if not differences.is_inexact(x):
                    return x.clone()
                signs = torch.randn(x.shape, generator=generator, dtype=torch.float64, device="cpu")
                return differences.widen(x) * (1 + size * signs.to(x.device))

            return walk.copy_with(self._run_whole(whole_op, convert), Tensor.clone)

        def moved(result: dict[str, Tensor], label: str) -> Tensor:
            return differences.magnitudes((result[label] - center[label]).cpu())

        noise: dict[str, Tensor] = {}
        # An op need not take float64, and then its tolerance rests on its results alone.
        with contextlib.suppress(Exception):
            center = nudged(0, 0)
            pairs = [(nudged(n, _NUDGE), nudged(n, 8 * _NUDGE)) for n in range(4)]
            for label, value in center.items():
                is_alike = isinstance(value, Tensor) and value.shape == self._values[label].shape
                if is_alike and differences.is_inexact(value):
                    moves = ((moved(near, label), moved(far, label)) for near, far in pairs)
                    # A jump, as of floor() at a whole number, does not grow with the nudge.
                    smooth = [near.where(far > 4 * near, 0) for near, far in moves]
                    noise[label] = torch.stack(smooth).amax(0) / _NUDGE
        return noise

    def _results(self, fn: Op, leaves: Sequence[object]) -> Iterator[tuple[str, object]]:
        __tracebackhide__ = True
        # Copies, since an in-place op may not touch a leaf that requires its gradient.
        arguments = [x.clone() if isinstance(x, Tensor) and x.requires_grad else x for x in leaves]
        with seeds.seeded(self._world.seed), torch.enable_grad():
            result = fn(*arguments)
        outputs = []
        for leaf in walk.result_leaves(result).values():
            yield f"output{leaf.path}", (value := walk.as_tensor(leaf.value))
            if isinstance(value, Tensor) and value.requires_grad:
                outputs.append(value)
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                yield f"input {index} afterwards", argument
        torch.autograd.backward(outputs, [*map(_output_gradient, outputs, itertools.count())])
        for index, x in enumerate(leaves):
            if isinstance(x, Tensor) and x.grad is not None:
                yield f"gradient of input {index}", x.grad


def _fresh(argument: object) -> object:
    """A copy of an argument that holds tensors, so that no run sees what another wrote to them."""
    return walk.copy_with(argument, Tensor.clone) if walk.tensors_of(argument) else argument


def _output_gradient(output: Tensor, number: int) -> Tensor:
    """Make a gradient for an output.

    It differs by output and element, or a gradient that lands in the wrong place would pass.
    """
    steps = torch.arange(output.shape.numel(), device="cpu").view(output.shape)
    full = (((steps * 7 + number * 5) % 23 + 4) / 8).to(output.device, output.dtype)
    if not isinstance(output, DTensor):
        return full
    placements = [p if type(p) is Shard else Replicate() for p in output.placements]
    return distribute(full, output.device_mesh, placements)


def _is_refusal(error: BaseException) -> bool:
    """DTensor's own ``raise``, as opposed to a local op that failed or an error of the user's."""
    if isinstance(error, NotImplementedError):
        return True
    entry = error.__traceback__
    assert entry is not None
    while entry.tb_next is not None:
        entry = entry.tb_next
    code = entry.tb_frame.f_code
    return (
        code.co_filename.startswith(os.path.join(TORCH_ROOT, "distributed", "tensor"))
        and dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    )
