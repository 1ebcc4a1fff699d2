"""What a training check that passed has to say."""

import collections
import dataclasses
import decimal
import math
import re
import warnings
from collections.abc import Sequence

import torch

from harness._util.text import shorten
from harness.checks.training.clipping import Clipping
from harness.checks.training.phases import GRADIENT
from harness.errors import HarnessWarning, ToleranceWarning

# Among what is uncompared.
COMMON_SCALE = "the common scale of the gradients"
INPUT_SCALE = "the scale of the input's gradient"
_WHY_UNCOMPARED = {
    COMMON_SCALE: (
        "the step clips or normalizes them, and training again with gradients too small to be "
        "clipped did not get past that. So a sum in place of a mean would pass. Check once with a "
        "step that does neither."
    ),
    INPUT_SCALE: (
        "the losses that the ranks ran backward from do not show whether they average or add up. "
        "So it could be off by the number of ranks or of micro-batches. Call backward() on each "
        "rank's own part of the loss, with no gradient argument."
    ),
}


@dataclasses.dataclass(frozen=True)
class TrainingReport:
    """What a training check compared, and how sharply. ``print`` gives a summary."""

    compared: dict[str, int]
    """The number of comparisons, by phase."""
    precision: torch.dtype
    """The coarsest dtype in the computation, from which the tolerances follow."""
    unchecked_gradients: tuple[str, ...]
    """The parameters whose gradients are no larger than their rounding noise."""
    uncompared: tuple[str, ...]
    """What had nothing to be compared with, such as a share's mean, or what an engine hides."""
    sharpness_by_gradient: dict[str, float] = dataclasses.field(default_factory=dict)
    """For each parameter, the smallest relative error in its gradient's scale that would fail."""
    skipped_steps: tuple[int, ...] = ()
    """Those in which neither side changed a weight, as after an overflow."""

    @property
    def sharpness(self) -> float:
        """The smallest relative error that this run would have caught in any gradient.

        0.02 means that a gradient which is 2% too large or too small would have failed. It leaves
        out ``unchecked_gradients`` and ``uncompared``, and is infinite if that leaves none.
        """
        figures = self.sharpness_by_gradient
        return max(
            (v for n, v in figures.items() if n not in self.unchecked_gradients),
            default=float("inf"),
        )

    def __str__(self) -> str:
        counts = ", ".join(f"{phase} {count}" for phase, count in self.compared.items())
        lines = [f"comparisons in {self.precision}: {counts}"]
        figures = {
            v: n for n, v in self.sharpness_by_gradient.items() if n not in self.unchecked_gradients
        }
        if figures and math.isfinite(self.sharpness):
            lines.append(
                f"a gradient that is off by {_percent(self.sharpness)} would have been caught "
                f"(the least sharp is {figures[self.sharpness]})"
            )
        for heading, names in {
            "unchecked gradients": self.unchecked_gradients,
            "uncompared": self.uncompared,
            "skipped steps": self.skipped_steps,
        }.items():
            if names:
                lines.append(f"{heading}: {', '.join(map(str, names))}")
        return "\n".join(lines)


def _percent(figure: float) -> str:
    """Write a percentage, rounded up, since a smaller error than the figure may pass."""
    rounded = decimal.Context(2, decimal.ROUND_UP).create_decimal(repr(figure))
    return f"{100 * float(rounded):g}%"


@dataclasses.dataclass
class Tally:
    """What has been compared so far. A checkpoint carries it over to the ranks that resume."""

    compared: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    uncompared: dict[str, None] = dataclasses.field(default_factory=dict)
    moved: dict[str, None] = dataclasses.field(default_factory=dict)  # had a gradient, and not 0
    checked: set[str] = dataclasses.field(default_factory=set)  # where a factor of 2 would show
    sharpness: dict[str, float] = dataclasses.field(default_factory=dict)
    has_gradients: bool = False  # the reference has had one that is finite, and not all 0
    skipped: list[int] = dataclasses.field(default_factory=list)
    headrooms: dict[int, float] = dataclasses.field(default_factory=dict)  # as in StepInputs
    clipping: Clipping = dataclasses.field(default_factory=Clipping)

    def report(self, precision: torch.dtype) -> TrainingReport:
        return TrainingReport(
            dict(self.compared),
            precision,
            tuple(name for name in self.moved if name not in self.checked),
            tuple(self.uncompared),
            dict(self.sharpness),
            tuple(self.skipped),
        )


def warn_of_unchecked(report: TrainingReport, also: Sequence[str] = ()) -> TrainingReport:
    """Warn of unchecked gradients, at the end of a public check.

    ``also`` names what an earlier run of it left unchecked.
    """
    unchecked = tuple(dict.fromkeys((*report.unchecked_gradients, *also)))
    # Some biases have no gradient whatever the loss, such as that of attention's keys.
    if not all(name.endswith("bias") for name in unchecked):
        warnings.warn(
            f"the gradients of {', '.join(unchecked)} are no larger than their rounding "
            f"noise in {report.precision}, so errors in them would pass. Use a loss that depends "
            "on them more, or check in float32 too.",
            ToleranceWarning,
            stacklevel=3,
        )
    for name in (each for each in report.uncompared if each in _WHY_UNCOMPARED):
        text = f"{name} went unchecked: {_WHY_UNCOMPARED[name]}"
        warnings.warn(text, HarnessWarning, stacklevel=3)
    hidden = [
        each.removeprefix(f"{GRADIENT} ")
        for each in report.uncompared
        if each.startswith(f"{GRADIENT} ") and not re.match(rf"{GRADIENT} input($|[.[])", each)
    ]
    if hidden:
        warnings.warn(
            f"the engine hides the gradients of {shorten(', '.join(hidden), 200)}, so only the "
            "weights after each step were compared, and Adam's barely depend on a gradient's "
            "scale. If its torch optimizer updates copies of the parameters, give the Engine a "
            "full_state that gathers those copies.",
            HarnessWarning,
            stacklevel=3,
        )
    return dataclasses.replace(report, unchecked_gradients=unchecked)
