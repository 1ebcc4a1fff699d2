"""Deciding whether one tensor of a step is the reference's, but for rounding."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from harness._util.text import indent
from harness.checks import differences
from harness.checks.pieces import Whole
from harness.checks.training import phases, scale, tolerances
from harness.checks.training.noise import Noise
from harness.checks.training.phases import BUFFER, GRADIENT, LOSS, PARAMETER, STATE
from harness.checks.training.reference_run import Key, StepResult, Values
from harness.checks.training.report import Tally
from harness.errors import TrainingMismatch

__tracebackhide__ = True


@dataclasses.dataclass
class Judge:
    """Compares the tensors of one step, on rank 0. Step 0 is the state before training."""

    subject: str
    step: int
    ranks: int
    tally: Tally
    result: StepResult
    declared: frozenset[torch.dtype]  # the dtypes that the sharded side says it also uses
    is_engine: bool
    noise: Noise | None = None  # without it, all must be exact
    before: Values = dataclasses.field(default_factory=dict)  # parameters and buffers
    fits: dict[Key, scale.Fit] = dataclasses.field(default_factory=dict)  # of the gradients

    def compare(
        self,
        key: Key,
        whole: Whole,
        expected: Tensor,
        context: Sequence[str] = (),
        select: Callable[[Tensor], Tensor | None] = lambda tensor: tensor,
    ) -> None:
        """Fail unless ``whole`` is ``expected`` but for rounding.

        ``select`` is what took ``expected`` out of the reference's tensor.
        """
        self.tally.compared[key.phase] += 1
        self._check_dtype(key, whole.value.dtype, expected.dtype)
        versions = (whole.value, *whole.differing_replicas.values())
        if whole.value.shape != expected.shape:
            problems = differences.describe(whole, expected, 0, self.ranks)
            if self.is_engine and key.phase == PARAMETER:
                problems.append(
                    "if the engine shards it, give the Engine a full_state to gather it"
                )
            self.fail(key, [*problems, *context])
        tolerance = tolerances.Tolerance(expected)
        if self.noise is None:
            tolerance = tolerances.Tolerance(expected := self._as_cast(expected, whole.value))
        elif differences.is_inexact(expected):
            tolerance = self._tolerance(key, versions, expected, self.noise, select)
        if not (tolerance.is_met or tolerance.covers(*versions)):
            problems = differences.describe(
                whole, expected, tolerance.of_each_element(), self.ranks
            )
            was = self.before.get(key.name) if key.phase in (PARAMETER, BUFFER) else None
            if was is not None and torch.equal(whole.value, was.to(whole.value.dtype)):
                problems.append("it has not changed since the step before")
            self.fail(key, [*problems, *context])
        if key.phase == GRADIENT and self.noise:
            self._check_scale(key, versions, expected, self.noise, context)
            if key.name not in self.tally.checked and not tolerance.covers(expected / 2):
                self.tally.checked.add(key.name)

    def fail(self, key: Key, problems: Sequence[str]) -> NoReturn:
        moment = f"at step {self.step}" if self.step else "before training"
        error = TrainingMismatch(
            f"{self.subject} first differs from one process {moment}, in "
            f"{phases.label(key.phase, key.name)}:\n" + indent("\n".join(problems))
        )
        error.step, error.phase, error.name = self.step, key.phase, key.name
        raise error from None

    def _check_dtype(self, key: Key, actual: torch.dtype, expected: torch.dtype) -> None:
        # Mixed precision leaves these in their own dtype, unless an engine hides its master copies.
        is_weight = key.phase in (PARAMETER, STATE) and not self.is_engine
        if actual not in (expected, *(() if is_weight else self.declared)):
            hint = "For mixed precision of your own, pass precision=."
            if self.is_engine:
                hint = "For mixed precision, build the model in float32 and pass precision=."
            self.fail(key, [f"it is {actual}, expected {expected}. {hint}"])

    def _as_cast(self, expected: Tensor, actual: Tensor) -> Tensor:
        """Return ``expected`` as it would be after the casts that explain ``actual``.

        Mixed precision may cast the buffers, and make its master weights from cast ones.
        """
        for dtype in self.declared if self.is_engine and expected.is_floating_point() else ():
            if (rounded := expected.to(dtype).to(actual.dtype)).equal(actual):
                return rounded
        return expected.to(actual.dtype)

    def _tolerance(
        self,
        key: Key,
        versions: Sequence[Tensor],
        expected: Tensor,
        noise: Noise,
        select: Callable[[Tensor], Tensor | None],
    ) -> tolerances.Tolerance:
        def moves() -> Iterator[tolerances.Moves]:
            for each in noise.moves(key):
                if (own := select(each.largest)) is not None:
                    yield each._replace(largest=own)

        parameter = key.name.partition(" (")[0]
        is_hidden = phases.label(GRADIENT, parameter) in self.tally.uncompared
        is_weight = key.phase in (PARAMETER, STATE)
        dtypes = [expected.dtype, versions[0].dtype, *([] if is_weight else [noise.precision])]
        return tolerances.find(
            versions,
            expected,
            differences.coarsest(dtypes),
            before=self.before.get(key.name) if key.phase == PARAMETER else None,
            noise=moves(),
            related=self._related(key.phase),
            has_own_gradient=is_weight and (is_hidden or noise.has_partial_gradient(parameter)),
            is_gradient=key.phase == GRADIENT,
        )

    def _related(self, phase: str) -> Collection[Tensor]:
        if phase == GRADIENT:
            return self.result.gradients[0].values()
        if phase in (LOSS, BUFFER):
            return [*self.result.outputs.values(), *self.result.state[BUFFER].values()]
        return ()

    def _check_scale(
        self,
        key: Key,
        versions: Sequence[Tensor],
        expected: Tensor,
        noise: Noise,
        context: Sequence[str],
    ) -> None:
        for version in versions:
            if (fit := scale.fit(version, expected)) is None:
                continue
            self.fits.setdefault(key, fit)
            if abs(fit.error) <= scale.floor(noise.precision):
                continue
            allowed = scale.tolerance(fit, noise.fits(key), noise.precision)
            if abs(fit.error) <= allowed:
                continue
            bias = noise.bias(key)
            if scale.beyond_bias(fit.error, bias) > allowed:
                allowed += abs(bias) if bias * fit.error > 0 else 0
                digits = 3 - math.floor(math.log10(min(abs(fit.error), 1)))
                problem = (
                    f"as a whole it is {1 + fit.error:.{digits}g} times the reference, and "
                    f"rounding allows its scale an error of {100 * allowed:.2g}%"
                )
                replicas = ["replicas disagree"] if version is not versions[0] else []
                self.fail(key, [problem, *replicas, *context])
