"""Keeping the sharded run and the comparison in step, and giving the outcome to all ranks."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence

from harness.checks import agreement
from harness.checks.training import hints, tracing
from harness.checks.training.clipping import Clipping
from harness.checks.training.comparison import Records, TrainingComparison
from harness.checks.training.outputs import mean_square
from harness.checks.training.phases import LOSS, OUTPUT
from harness.checks.training.recording import ShardedRun, StepRecord
from harness.checks.training.reference_run import ReferenceRun, StepInputs
from harness.checks.training.report import COMMON_SCALE, TrainingReport
from harness.checks.training.transfer import Transfer, alone, size_of
from harness.errors import HarnessError, HarnessWarning, TrainingMismatch, add_note

__tracebackhide__ = True

# A small model takes all its steps before the reference takes any, which saves round trips. A
# larger one is compared after each step, so that its memory does not grow with their number.
_MOST_PENDING = 1 << 23  # bytes on one rank
_MOST_PENDING_IF_COUNTED = 1 << 27  # where taking turns could change what a step does
_CHANGED = (
    "the unsharded model's {} is not what it was before parallelize ran, so an error that "
    "changed both sides would pass. parallelize or the step changed something that build() or "
    "the model reads: a global, a class attribute, one of torch's settings, or a module that "
    "build() shares between calls. Make that change before the check, or only to the model that "
    "parallelize is given, and let build() make a new model each time."
)
_SHRUNK = (
    "this is the gradient before clipping, which hid the difference. To see it, the check trained "
    "again with the gradients of both sides divided by {}"
)


class Check:
    """One comparison of a sharded run with one process. All ranks make one, and call it alike."""

    def __init__(self, run: ShardedRun, subject: str) -> None:
        self.run, self._subject = run, subject
        self.transfer = Transfer(run.world)
        # Makes the run anew, to repeat a step. Also returns how many steps that run has taken.
        self.restart: Callable[[], tuple[ShardedRun, int]] | None = None
        optimizer = run.job.reference_optimizer or run.plain_optimizer
        self._job = dataclasses.replace(run.job, reference_optimizer=optimizer)
        self._pending: list[StepRecord] = []
        self._steps = 0

    @functools.cached_property
    def comparison(self) -> TrainingComparison:
        """The comparison with the unsharded model, which only rank 0 may ask for."""
        return TrainingComparison(self._job, self.run.world.device, self.transfer, self._subject)

    def begin(self) -> None:
        self._add(self.run.record_state())

    def train(self, first: int, last: int) -> None:
        for index in range(first, last + 1):
            self._add(self.run.train(index))
            self._steps = index

    def compare_pending(self) -> None:
        def compare(steps: Sequence[Records]) -> None:
            self.comparison.compare(steps)

        records, self._pending = self._pending, []
        if records:
            with self._explaining():
                self.transfer.on_rank_zero(records, compare)

    def finish(self) -> TrainingReport:
        """End the check and return its report.

        Where clipping or the default loss has left gradients unchecked, it trains again.
        """
        report, job, world = self._report(), self.run.job, self.run.world
        if change := self._change():
            warnings.warn(_CHANGED.format(change), HarnessWarning, stacklevel=3)
        else:
            check_step = functools.partial(self.run.baseline.check_step, self._job, self._steps)
            agreement.run_on_rank_zero(world, check_step)
        if (clipping := agreement.run_on_rank_zero(world, self._true_clipping)).factors:
            return self._past_clipping(report, clipping)
        has_own_loss = job.loss or job.step or job.reference_step or self.run.engine
        if has_own_loss or not report.unchecked_gradients:
            return report
        weighted = dataclasses.replace(job, loss=functools.partial(mean_square, weighted=True))
        run = ShardedRun(self.run.world, weighted, baseline=self.run.baseline)
        again = Check(run, "sharded training, with a loss that moves more weights,")
        again.begin()
        # As far as the first update, since a scaler may skip some.
        steps = (
            n for n in range(1, len(report.skipped_steps) + 2) if n not in report.skipped_steps
        )
        again.train(1, next(steps))
        second = again._report()
        return dataclasses.replace(
            report,
            unchecked_gradients=tuple(
                name for name in report.unchecked_gradients if name in second.unchecked_gradients
            ),
            sharpness_by_gradient={
                name: min(figure, second.sharpness_by_gradient.get(name, figure))
                for name, figure in report.sharpness_by_gradient.items()
            },
        )

    def _past_clipping(self, report: TrainingReport, clipping: Clipping) -> TrainingReport:
        """Train again with gradients that clipping leaves alone. The sharpness is that run's."""
        second = None
        # Without a sharpness, the step has already refused to be called once more.
        if any(map(math.isfinite, report.sharpness_by_gradient.values())):
            second = self._train_shrunk(clipping)
        if second is None:
            return dataclasses.replace(
                report,
                uncompared=(*report.uncompared, COMMON_SCALE),
                sharpness_by_gradient=dict.fromkeys(report.sharpness_by_gradient, math.inf),
            )
        return dataclasses.replace(
            report,
            unchecked_gradients=second.unchecked_gradients,
            sharpness_by_gradient=second.sharpness_by_gradient,
        )

    def _train_shrunk(self, clipping: Clipping) -> TrainingReport | None:
        """Train again with shrunken gradients, and return the report.

        None if that shows nothing.
        """
        shrinkage = clipping.shrinkage()
        try:
            again = self._train_anew(shrinkage)
            if again is None:
                return None
            report = again._report()
        except TrainingMismatch as error:
            if not self._is_repeatable():
                return None
            hints.extend(error, [_SHRUNK.format(round(1 / shrinkage))])
            raise
        shrunk = agreement.run_on_rank_zero(self.run.world, lambda: again.comparison.tally.clipping)
        return report if clipping.is_escaped_by(shrunk) else None

    def _is_repeatable(self) -> bool:
        """Whether a second run passes too.

        With a step that fetches its own data it does not: rank 0 has called it more often by now.
        """
        with contextlib.suppress(TrainingMismatch):
            if again := self._train_anew(shrinkage=1):
                again.compare_pending()
                return True
        return False

    def _train_anew(self, shrinkage: float) -> "Check | None":
        """Run the check again from the start, with the gradients multiplied by ``shrinkage``.

        It returns None if the program cannot run twice, or has no loss whose gradient could be
        shrunk.
        """
        world, job = self.run.world, dataclasses.replace(self.run.job, shrinkage=shrinkage)
        try:
            again = Check(ShardedRun(world, job, baseline=self.run.baseline), self._subject)
            again.begin()
            for index in range(1, self._steps + 1):
                record = again.run.train(index)
                if shrinkage != 1 and all(world.gather(record.backward_loss is None)):
                    return None
                again._add(record)
                del record  # or it would outlive its comparison
        except (TrainingMismatch, HarnessError):
            raise
        except Exception:
            return None
        return again

    def _true_clipping(self) -> Clipping:
        """Find the clipping that small gradients escape, by training the reference alone on them.

        Rank 0 calls it once all is compared.
        """
        found, shrunk = self.comparison.tally.clipping, Clipping()
        if found.factors:
            del self.comparison  # to make room
            job = dataclasses.replace(self._job, shrinkage=found.shrinkage())
            with contextlib.suppress(Exception), alone():  # a step may refuse to be called again
                run = ReferenceRun(job, self.run.world.device)
                for index in range(1, self._steps + 1):
                    shrunk = shrunk.then(run.train(StepInputs(index)).clipping)
        return found.beyond(shrunk)

    def _add(self, record: StepRecord) -> None:
        self._pending.append(record)
        most = _MOST_PENDING_IF_COUNTED if self._job.may_count_calls else _MOST_PENDING
        if max(self.run.world.gather(size_of(self._pending))) > most:
            self.compare_pending()

    def _report(self) -> TrainingReport:
        self.compare_pending()
        with self._explaining():
            return agreement.run_on_rank_zero(self.run.world, lambda: self.comparison.finish())

    def _change(self) -> str:
        return agreement.run_on_rank_zero(self.run.world, self.run.baseline.first_change)

    def _new_run(self) -> ShardedRun:
        return ShardedRun(self.run.world, self.run.job, baseline=self.run.baseline)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Add likely causes to an error of the block, which must raise on all ranks alike."""
        try:
            yield
        except Exception as error:
            if change := self._change():
                add_note(error, _CHANGED.format(change))
            if isinstance(error, TrainingMismatch) and error.phase in (OUTPUT, LOSS):
                vars(self).pop("comparison", None)  # to make room
                with contextlib.suppress(Exception):  # the mismatch matters more than its cause
                    self._name_module(error)
            raise

    def _name_module(self, error: TrainingMismatch) -> None:
        run, done = self.restart() if self.restart else (self._new_run(), 0)
        for index in range(done + 1, error.step):
            run.train(index)
        if found := tracing.first_module(run, self._job, error.step, self.transfer):
            error.module, line = found
            hints.extend(error, [line])
