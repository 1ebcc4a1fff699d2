"""Does an op on DTensors compute what it does on the full tensors?"""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from harness._util.text import indent
from harness.checks import agreement, differences
from harness.checks.op_results import ExpectedResults, Layout
from harness.errors import HarnessWarning, add_note
from harness.rank.world import World
from harness.stand_ins import refuse_mode

_MOST_COMBINATIONS = 5000
_MOST_LISTED = 4


@dataclasses.dataclass(frozen=True)
class OpReport:
    """What ``check_op`` tried. A layout has a tuple of placements for each input, or None."""

    agreed: list[Layout]
    """The layouts in which the op matched."""
    unsupported: dict[Layout, str]
    """The layouts that torch refused, with its reason."""

    def __str__(self) -> str:
        lines = [f"{len(self.agreed)} agreed, {len(self.unsupported)} unsupported"]
        for layout, reason in itertools.islice(self.unsupported.items(), _MOST_LISTED):
            lines.append(f"  unsupported, {_show(layout)}: {reason}")
        return "\n".join(lines)


def check_op(
    world: World,
    fn: Callable[..., object],
    *full_inputs: object,
    placements: Sequence[Sequence[Placement] | None] | None = None,
    mesh: DeviceMesh | None = None,
    reference: Callable[..., object] | None = None,
    precision: torch.dtype | None = None,
) -> OpReport:
    """Fail unless ``fn`` on DTensors gives what it gives on the full tensors. All ranks call it.

    It compares values, global shape, dtype and device, and the gradients of the inputs that
    require them. Each shard must be what its placement claims, and replicas must agree. Rank 0's
    inputs are used. ``placements`` holds one list for each input, and None tries every
    combination. ``reference`` stands in for an ``fn`` that takes only DTensors. ``precision`` names
    a coarser dtype that only the sharded op computes or communicates in.
    """
    __tracebackhide__ = True
    refuse_mode("check_op")
    agreement.check_world("check_op", world)
    mesh = world.mesh() if mesh is None else mesh
    if mesh.size() != world.size:
        raise ValueError(f"the mesh must cover all {world.size} ranks, as world.mesh(...) does.")
    layouts = _layouts(full_inputs, placements, mesh)
    shared = agreement.from_rank_zero(
        world, [x.detach() for x in full_inputs if isinstance(x, Tensor)]
    )
    inputs = [
        shared.pop(0).to(world.device).requires_grad_(x.requires_grad)
        if isinstance(x, Tensor)
        else x
        for x in full_inputs
    ]
    expected = ExpectedResults(world, reference or fn, inputs, precision)
    report, wrong = OpReport([], {}), {}
    for layout in layouts:
        try:
            held, refusal = expected.run_sharded(fn, mesh, layout)
        except Exception as error:
            add_note(error, f"check_op was trying {_show(layout)}, which works unsharded.")
            raise
        results = world.gather((held, refusal))
        refusals = [reason for _, reason in results if reason]
        if problems := expected.compare([own for own, _ in results], is_whole=not refusals):
            wrong[layout] = problems
        elif refusals:
            report.unsupported[layout] = refusals[0]
        else:
            report.agreed.append(layout)
    _fail_if_wrong(getattr(fn, "__name__", "the op"), report, wrong)
    if labels := expected.without_finite_values():
        warnings.warn(
            f"check_op found no finite value in the unsharded op's {', '.join(labels)}, so errors "
            "there would pass. Give it inputs in the op's domain.",
            HarnessWarning,
            stacklevel=2,
        )
    if report.unsupported and world.rank == 0:
        print(f"check_op: {report}")
    return report


def _fail_if_wrong(name: str, report: OpReport, wrong: dict[Layout, list[str]]) -> None:
    __tracebackhide__ = True
    if wrong:
        listed = itertools.islice(wrong.items(), _MOST_LISTED)
        details = (f"{_show(layout)}:\n" + indent("\n".join(lines)) for layout, lines in listed)
        raise AssertionError(
            f"{name} on DTensors differs from {name} on the full tensors.\n"
            + "\n".join(details)
            + f"\nOf the placements tried, {len(wrong)} wrong, {report}"
        )
    if not report.agreed:
        raise AssertionError(
            f"check_op compared nothing, since every placement was refused: {report}"
        )


def _layouts(
    inputs: Sequence[object],
    placements: Sequence[Sequence[Placement] | None] | None,
    mesh: DeviceMesh,
) -> list[Layout]:
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if not tensors or any(isinstance(x, DTensor) for x in tensors):
        raise TypeError("check_op takes the full, plain tensors, each as an argument of its own.")
    if placements is None:
        choices = [_choices(x, mesh.ndim) if isinstance(x, Tensor) else [None] for x in inputs]
        layouts = list(itertools.islice(itertools.product(*choices), _MOST_COMBINATIONS + 1))
        if len(layouts) > _MOST_COMBINATIONS:
            raise ValueError(
                f"these inputs have over {_MOST_COMBINATIONS} combinations of placements. "
                "Draw one with strategies.placements, and pass it as placements=."
            )
        return layouts
    given = list(placements)
    if len(given) == len(tensors):  # other arguments need no entry
        given = [given.pop(0) if isinstance(x, Tensor) else None for x in inputs]
    if len(given) != len(inputs) or any(isinstance(own, Placement) for own in given):
        raise ValueError(
            f"placements must hold one list for each of the {len(inputs)} inputs, such as "
            f"{[[Shard(0)] * mesh.ndim] * len(inputs)}, not {placements}."
        )
    return [tuple(_checked(x, own, mesh.ndim) for x, own in zip(inputs, given, strict=True))]


def _choices(tensor: Tensor, mesh_ndim: int) -> Sequence[tuple[Placement, ...] | None]:
    partial = [Partial()] if differences.is_inexact(tensor) else []
    each = [Replicate(), *map(Shard, range(tensor.ndim)), *partial]
    return list(itertools.product(each, repeat=mesh_ndim))


def _checked(
    value: object, placements: Sequence[Placement] | None, mesh_ndim: int
) -> tuple[Placement, ...] | None:
    if not isinstance(value, Tensor):
        return None
    dims = range(-value.ndim, value.ndim)
    if len(placements or ()) != mesh_ndim or not all(
        type(p) in (Replicate, Partial) or (type(p) is Shard and p.dim in dims)
        for p in placements or ()
    ):
        raise ValueError(
            f"{placements} does not suit a tensor of shape {tuple(value.shape)} on a {mesh_ndim}-D "
            "mesh: give one Shard, Replicate or Partial for each mesh dimension."
        )
    return tuple(Shard(p.dim % value.ndim) if type(p) is Shard else p for p in placements or ())


def _show(layout: Layout) -> str:
    return f"placements={[own and list(own) for own in layout]}"
