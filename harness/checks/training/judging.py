"""From the ranks' records to the one verdict that all of them share."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence

from harness.checks import agreement
from harness.checks.training.job import mean_square
from harness.checks.training.recording import History, ShardedRun
from harness.checks.training.verdict import TrainingReport, Verdict
from harness.errors import HarnessWarning, ToleranceWarning, add_note
from harness.rank import runtime

__tracebackhide__ = True

_ALONE = (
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


def judge(run: ShardedRun, history: History, subject: str) -> TrainingReport:
    """All ranks must call it. Gradients that the default loss drowns get a second look."""
    change = agreement.decided_by_first(run.world, run.baseline.first_change)
    try:
        report, job = _decide(run, history, subject), run.job
    except Exception as error:
        if change:
            add_note(error, _CHANGED.format(change))
        raise
    if change:
        warnings.warn(_CHANGED.format(change), HarnessWarning, stacklevel=3)
    if not report.drowned or job.loss or job.step or job.reference_step:
        return report
    tilted = dataclasses.replace(job, loss=functools.partial(mean_square, tilted=True))
    again = ShardedRun(run.world, tilted, baseline=run.baseline)
    history = again.collect([again.record_start(), again.train(1)])
    second = _decide(again, history, "sharded training, with a loss that moves more weights,")
    drowned = tuple(name for name in report.drowned if name in second.drowned)
    return dataclasses.replace(report, drowned=drowned)


def warn_of_drowned(report: TrainingReport, also: Sequence[str] = ()) -> TrainingReport:
    """For a public check to end with. ``also`` names what an earlier run of it left unchecked."""
    drowned = tuple(dict.fromkeys((*report.drowned, *also)))
    # Some biases have no gradient whatever the loss, such as that of attention's keys.
    if not all(name.endswith("bias") for name in drowned):
        warnings.warn(
            f"the gradients of {', '.join(drowned)} are no larger than their rounding "
            f"noise in {report.precision}, so errors in them would pass. Use a loss that depends "
            "on them more, or check in float32 too.",
            ToleranceWarning,
            stacklevel=3,
        )
    return dataclasses.replace(report, drowned=drowned)


def _decide(run: ShardedRun, history: History, subject: str) -> TrainingReport:
    job = dataclasses.replace(
        run.job, reference_optimizer=run.job.reference_optimizer or run.plain_optimizer
    )

    def decide() -> TrainingReport:
        rank = runtime.current()
        assert rank is not None
        with rank.interceptor.refusing(_ALONE):
            return Verdict(job, run.world.device, history, subject).reach()

    return agreement.decided_by_first(run.world, decide)
