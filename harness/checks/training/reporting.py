"""Running the comparison on rank 0, and giving its report or error to all ranks."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence

from harness.checks import agreement
from harness.checks.training.comparison import TrainingComparison, TrainingReport
from harness.checks.training.job import mean_square
from harness.checks.training.recording import History, ShardedRun
from harness.errors import HarnessWarning, ToleranceWarning, add_note
from harness.rank import runtime

__tracebackhide__ = True

_COMMUNICATES = (
    "while the check trained the unsharded model, which rank 0 does alone. Pass "
    "reference_step= or reference_optimizer= with the single-process version, and keep "
    "communication out of build and loss."
)
_CHANGED = (
    "the unsharded model's {} is not what it was before parallelize ran, so an error that "
    "changed both sides would pass. parallelize or the step changed something that build() or "
    "the model reads: a global, a class attribute, one of torch's settings, or a module that "
    "build() shares between calls. Make that change before the check, or only to the model that "
    "parallelize is given, and let build() make a new model each time."
)


def compare_run(run: ShardedRun, history: History, subject: str) -> TrainingReport:
    """All ranks must call it. If the default loss leaves gradients unchecked, it tries another."""
    change = agreement.run_on_rank_zero(run.world, run.baseline.first_change)
    try:
        report, job = _compare(run, history, subject), run.job
    except Exception as error:
        if change:
            add_note(error, _CHANGED.format(change))
        raise
    if change:
        warnings.warn(_CHANGED.format(change), HarnessWarning, stacklevel=3)
    if not report.unchecked_gradients or job.loss or job.step or job.reference_step:
        return report
    weighted = dataclasses.replace(job, loss=functools.partial(mean_square, weighted=True))
    again = ShardedRun(run.world, weighted, baseline=run.baseline)
    history = again.collect([again.record_state(), again.train(1)])
    second = _compare(again, history, "sharded training, with a loss that moves more weights,")
    still = (name for name in report.unchecked_gradients if name in second.unchecked_gradients)
    return dataclasses.replace(report, drowned=tuple(still))


def warn_of_unchecked(report: TrainingReport, also: Sequence[str] = ()) -> TrainingReport:
    """For a public check to end with. ``also`` names what an earlier run of it left unchecked."""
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
    return dataclasses.replace(report, drowned=unchecked)


def _compare(run: ShardedRun, history: History, subject: str) -> TrainingReport:
    job = dataclasses.replace(
        run.job, reference_optimizer=run.job.reference_optimizer or run.plain_optimizer
    )

    def decide() -> TrainingReport:
        rank = runtime.current()
        assert rank is not None
        with rank.interceptor.refusing(_COMMUNICATES):
            return TrainingComparison(job, run.world.device, history, subject).run()

    return agreement.run_on_rank_zero(run.world, decide)
