"""Measuring how far rounding moves the reference, by repeating a step with jitter."""

import collections
import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from harness import seeds
from harness.checks import differences
from harness.checks.training import scale, tolerances
from harness.checks.training.jitter import Jitter
from harness.checks.training.job import Job
from harness.checks.training.phases import GRADIENT
from harness.checks.training.reference_run import (
    Key,
    ReferenceRun,
    Snapshot,
    StepInputs,
    StepResult,
)

__tracebackhide__ = True

_NOISY_RUNS = 16


class ModelCopies:
    """More unsharded models, on rank 0, to repeat a step on. All share the memory of one.

    A step cannot be taken twice on one model, since the model, its scheduler and its scaler may
    count their calls. For the same reason each copy first goes through the steps that it missed.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device = job, device
        self._runs: list[ReferenceRun] = []  # all are kept, since a step may know one by its id
        self.headrooms: dict[int, float] = {}  # by step, as in StepInputs

    def ready_for(
        self, step: int, start: Snapshot, declared: frozenset[torch.dtype]
    ) -> ReferenceRun:
        """Return a model that has taken the steps before ``step``.

        The caller restores ``start`` in it.
        """
        behind = [run for run in self._runs if run.steps_taken < step]
        if not behind:
            self._runs.append(ReferenceRun(self._job, self._device))
            self.put_away(self._runs[-1])
        run = max(behind, key=lambda each: each.steps_taken, default=self._runs[-1])
        run.declared = declared
        for missed in range(run.steps_taken + 1, step):
            run.restore(start, with_optimizer_state=False)
            run.train(StepInputs(missed, (), self.headrooms.get(missed, 0)), is_dry=True)
        return run

    def put_away(self, run: ReferenceRun) -> None:
        run.share_memory_with(self._runs[0])


@dataclasses.dataclass
class _Moved:
    """The sums behind one tensor's ``Moves``."""

    bound: float  # of the reference's outliers
    largest: Tensor
    squares: float = 0
    runs: int = 0


class Noise:
    """The noisy runs of one step. Each is taken only on demand, and only its summary is kept."""

    def __init__(
        self,
        copies: ModelCopies,
        start: Snapshot,
        given: StepInputs,
        result: StepResult,
        declared: frozenset[torch.dtype],
        precision: torch.dtype,
    ) -> None:
        self._copies, self._start, self._given = copies, start, given
        self._expected, self._updates = result.tensors(), result.updates
        self._declared, self.precision = declared, precision
        self._moved: dict[Key, _Moved] = {}
        self._fits: dict[Key, list[scale.Fit]] = collections.defaultdict(list)
        self._biases: dict[Key, float] | None = None
        self._runs = 0
        self._is_dry = False

    def keep_only_gradients(self) -> None:
        """Drop all but the gradients, once the step is compared.

        From then on only ``fits`` and ``bias`` work, and take less time.
        """
        self._expected = {k: v for k, v in self._expected.items() if k.phase == GRADIENT}
        self._moved.clear()
        if self._updates < 2:  # a later update's gradients depend on the first
            self._start = self._start._replace(optimizer_state=[])
            self._given, self._is_dry = self._given._replace(gradients=(), term_sizes=()), True

    def has_partial_gradient(self, name: str) -> bool:
        return any(name in update for update in self._given.term_sizes)

    def moves(self, key: Key) -> Iterator[tolerances.Moves]:
        """Yield how far a tensor has moved in the runs so far, and again after each further one."""
        while True:
            if moved := self._moved.get(key):
                yield tolerances.Moves(moved.largest, math.sqrt(moved.squares / moved.runs))
            if self._runs == _NOISY_RUNS:
                return
            self._run()

    def fits(self, key: Key) -> list[scale.Fit]:
        needed = scale.runs_needed(self.precision)
        while self._runs < needed:
            self._run()
        return self._fits[key][:needed]

    def bias(self, key: Key) -> float:
        """Return the error in a gradient's scale that comes of casting the model's constants.

        Jitter gives each element an error of its own, so it misses one that they share. A gradient
        multiplies that by the power in which it depends on the constant.
        """
        if self._biases is None:
            self._biases = self._measure_biases()
        return self._biases.get(key, 0)

    def _measure_biases(self) -> dict[Key, float]:
        cast = {
            name: rounded
            for name, tensor in self._start.tensors.items()
            if (rounded := scale.biased_cast(tensor, self.precision)) is not None
        }
        if not cast:
            return {}
        run = self._new_run()
        run.adopt(cast)
        try:
            result = run.train(self._given, None, self._is_dry)
        finally:
            run.adopt(self._start.tensors)  # other models may have the very same buffer
        self._copies.put_away(run)
        return {
            key: fit.error
            for key, value, expected in self._pairs(result)
            if key.phase == GRADIENT and (fit := scale.fit(value, expected))
        }

    def _new_run(self) -> ReferenceRun:
        run = self._copies.ready_for(self._given.step, self._start, self._declared)
        run.restore(self._start, with_optimizer_state=not self._is_dry)
        return run

    def _pairs(self, result: StepResult) -> Iterator[tuple[Key, Tensor, Tensor]]:
        """Yield each tensor of a repeated step with its key and the reference's tensor."""
        # One that overflowed, where the reference did not, says nothing about rounding.
        for key, value in result.tensors().items() if result.updates == self._updates else ():
            expected = self._expected.get(key)
            if expected is not None and expected.shape == value.shape:
                yield key, value, expected

    def _run(self) -> None:
        step, run = self._given.step, self._new_run()
        jitter = Jitter(differences.rounding_error(self.precision), seeds.derive(step, self._runs))
        result = run.train(self._given, jitter, self._is_dry)
        self._runs += 1
        for key, value, expected in self._pairs(result):
            if key.phase == GRADIENT and (fit := scale.fit(value, expected)):
                self._fits[key].append(fit)
            if differences.is_inexact(expected) and not self._is_dry:
                self._add(key, value, expected)
        self._copies.put_away(run)

    def _add(self, key: Key, value: Tensor, expected: Tensor) -> None:
        wide = torch.promote_types(expected.dtype, torch.float32)
        move = (value.to(wide) - expected).abs().nan_to_num_(0, 0, 0)
        if key not in self._moved:
            self._moved[key] = _Moved(tolerances.outlier_bound(expected), move)
        moved = self._moved[key]
        moved.squares += tolerances.usual_size(move, expected, moved.bound) ** 2
        moved.runs += 1
        torch.maximum(moved.largest, move, out=moved.largest)
