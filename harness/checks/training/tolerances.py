"""How far rounding alone may take a sharded value from the reference. docs/parity.md says why."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from harness.checks import differences
from harness.checks.training.job import Job
from harness.checks.training.reference_run import ReferenceRun, StepInputs, StepResult

_NOISY_RUNS = 16
# Noise excuses at most this times the square root of eps: 0.4% in float32. A model can be that
# sensitive only where it is not continuous, as at a tie between experts.
_CEILING = 12


class NoisyRuns:
    """Reference runs with rounding-sized errors, on rank 0. Each is trained only on demand."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device = job, device
        self._runs: list[tuple[ReferenceRun, list[StepResult]]] = []

    def results(self, steps: Sequence[StepInputs], precision: torch.dtype) -> Iterator[StepResult]:
        """Each run's result of the last of those steps."""
        for number in range(_NOISY_RUNS):
            if number == len(self._runs):
                jitter = differences.rounding_error(precision)
                self._runs.append((ReferenceRun(self._job, self._device, jitter, number), []))
            run, results = self._runs[number]
            for given in steps[len(results) :]:
                results.append(run.train(len(results) + 1, given))
            yield results[-1]


def find(
    versions: Collection[Tensor],
    expected: Tensor,
    dtype: torch.dtype,
    *,
    before: Tensor | None,
    noisy: Iterable[Tensor | None],
    related: Collection[Tensor],
) -> Tensor | float:
    """A few roundings, and the noise of as many runs as it takes to cover all ``versions``.

    ``before`` is a parameter's earlier value. ``related`` give a scale to a gradient that
    is zero in theory, and so all noise.
    """

    def covers(tolerance: Tensor | float) -> bool:
        return not any(differences.differing(each, expected, tolerance).any() for each in versions)

    if covers(0.0):
        return 0.0
    eps, rounding = torch.finfo(dtype).eps, differences.rounding_error(dtype)
    if before is None:
        floor = 2 * rounding * differences.scale_of(expected, dtype)
    else:  # a parameter rounds once, unlike its update
        update = differences.largest(expected - before)
        floor = 2 * eps * differences.magnitudes(expected) + 4 * rounding * update
    if covers(floor):
        return floor
    scale = max([differences.largest(expected), *(differences.largest(p) / 20 for p in related)])
    tolerance, moves, usual = floor, [], differences.non_outliers(expected)
    for other in noisy:
        if other is not None and other.shape == expected.shape:
            moves.append(differences.magnitudes(differences.widen(other) - expected))
            stacked = torch.stack(moves)
            noise = 1.5 * stacked.amax(0) + 3 * differences.root_mean_square(stacked[:, usual])
            tolerance = floor + noise.clamp(max=_CEILING * math.sqrt(eps) * scale)
            if covers(tolerance):
                break
    return tolerance
