"""Comparing the ranks' records with the unsharded model, up to the first difference."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from harness._util.text import name_ranks, spans
from harness.checks import differences
from harness.checks.pieces import BadSharding, Piece, Whole
from harness.checks.training import hints, hyperparameters, results, scale
from harness.checks.training.job import Job
from harness.checks.training.judge import Judge
from harness.checks.training.model_state import NamedPieces, merge_ranks
from harness.checks.training.noise import ModelCopies, Noise
from harness.checks.training.phases import (
    BUFFER,
    GRADIENT,
    HYPERPARAMETER,
    PARAMETER,
    STATE,
    label,
)
from harness.checks.training.recording import StepRecord
from harness.checks.training.reference_run import Key, ReferenceRun, StepInputs, StepResult, Values
from harness.checks.training.report import Tally, TrainingReport
from harness.checks.training.transfer import Transfer
from harness.errors import TrainingMismatch

__tracebackhide__ = True

Records = Sequence[StepRecord]  # of one step, by rank

_STEP = Key(STATE, "optimizer.step()")
_NOT_FINITE = (
    "the unsharded model's gradients are not finite in {}, so there is nothing to compare. Scale "
    "the batch down, or lower the learning rate or the scaler's init_scale."
)
_NO_GRADIENT = (
    "the unsharded model has no gradient, or only zeros, when optimizer.step() is called, so there "
    "is nothing to compare. Run backward first, and on another batch if this one gives zeros. A "
    "step that updates the weights by hand must leave their gradients in place."
)
_ALL_HIDDEN = (
    "the engine hides every gradient, and no weight that the check can see was due to change, so "
    "nothing of the training was compared. Give the Engine a full_state that returns the weights "
    "which its optimizer updates, and take enough steps for a learning rate above 0."
)


class TrainingComparison:
    """Trains the reference and compares all ranks' records with it. It lives on rank 0."""

    def __init__(self, job: Job, device: torch.device, transfer: Transfer, subject: str) -> None:
        self._job, self._transfer, self._subject = job, transfer, subject
        self._reference = ReferenceRun(job, device)
        self._aliases = aliases_of(self._reference.model)
        self.tally = Tally()
        self._copies = ModelCopies(job, device)
        self._losses_are_reduced: list[bool] = []  # by step
        self._unmeasured: list[tuple[Noise, dict[Key, scale.Fit]]] = []  # for the sharpness
        self._has_seen_update = self._has_changed_weights = self._has_overflowed = False
        self._has_compared_update = False  # a parameter that the reference's step changed
        self._held_back: TrainingMismatch | None = None

    def resume(
        self, step: int, state: Mapping[str, Values], tally: Tally, declared: frozenset[torch.dtype]
    ) -> None:
        """Go on from a state that other ranks reached, and that has been compared."""
        self.tally, self._copies.headrooms = tally, tally.headrooms
        tally.sharpness.clear()  # this run measures its own
        self._reference.declared = declared
        for index in range(1, step + 1):
            self._reference.train(StepInputs(index, (), tally.headrooms.get(index, 0)))
        self._reference.adopt({name: v for own in state.values() for name, v in own.items()})

    def compare(self, steps: Sequence[Records]) -> None:
        self._losses_are_reduced += [results.is_loss_reduced(own) for own in steps if own[0].index]
        for records in steps:
            self._reference.declared |= {dtype for each in records for dtype in each.dtypes}
            if records[0].index:
                self._compare_step(records)
            else:
                judge = self._judge(records, StepResult(self._reference.state()))
                self._compare_state(judge, records)
        if not self._job.may_count_calls:  # now, to free what it needs
            self._measure_sharpness()

    def finish(self) -> TrainingReport:
        self._measure_sharpness()
        if self._held_back and not self._has_changed_weights:
            raise self._held_back
        if not self.tally.has_gradients:
            raise AssertionError(
                _NOT_FINITE.format("any step") if self._has_overflowed else _NO_GRADIENT
            )
        if not (self.tally.compared[GRADIENT] or self._has_compared_update):
            raise AssertionError(_ALL_HIDDEN)
        return self.tally.report(self._precision)

    @property
    def _precision(self) -> torch.dtype:
        return differences.coarsest(self._reference.dtypes | self._reference.declared)

    def _judge(self, records: Records, result: StepResult) -> Judge:
        first, declared = records[0], self._reference.declared
        return Judge(
            self._subject, first.index, len(records), self.tally, result, declared, first.is_engine
        )

    def _compare_step(self, records: Records) -> None:
        reference, index = self._reference, records[0].index
        judge = self._judge(records, StepResult())
        applied = [
            {
                name: self._whole(judge, Key(GRADIENT, name), pieces)
                for name, pieces in self._merged(each.gradients[number] for each in records).items()
            }
            for number in range(min(len(record.gradients) for record in records))
        ]
        headroom = 0 if any(record.updates for record in records) else 2 * len(records)
        self.tally.headrooms[index] = self._copies.headrooms[index] = headroom
        values = [{name: whole.value for name, whole in each.items()} for each in applied]
        term_sizes = [
            {name: whole.term_sizes for name, whole in each.items() if whole.term_sizes is not None}
            for each in applied
        ]
        given, start = StepInputs(index, values, headroom, term_sizes), reference.snapshot()
        judge.result, judge.before = reference.train(given), start.tensors
        self.tally.clipping = self.tally.clipping.then(judge.result.clipping)
        judge.noise = noise = Noise(
            self._copies, start, given, judge.result, reference.declared, self._precision
        )
        try:
            self._compare_phases(judge, records, applied)
        except TrainingMismatch as error:
            hints.add(error, self._job, reference, self._copies, start, given)
            raise
        fits = {
            key: fit
            for key, fit in judge.fits.items()
            if key.update is not None and key.name not in self.tally.sharpness
        }
        if fits:
            self.tally.sharpness |= dict.fromkeys((key.name for key in fits), math.inf)
            noise.keep_only_gradients()
            self._unmeasured.append((noise, fits))

    def _compare_phases(
        self, judge: Judge, records: Records, applied: Sequence[Mapping[str, Whole]]
    ) -> None:
        result = judge.result
        weights = result.state[PARAMETER].items()
        is_idle = not result.updates and all(judge.before[name].equal(v) for name, v in weights)
        is_finite = self._check_reference(judge, is_idle)
        self._check_updates(judge, records, is_idle)
        results.compare_outputs(judge, records, self._transfer)
        is_reduced = len(self._losses_are_reduced) > 1 and all(self._losses_are_reduced)
        has_own_step = bool(self._job.step) or judge.is_engine
        is_by_tokens = results.compare_loss(judge, records, is_reduced, has_own_step)
        if not is_idle:
            self._has_changed_weights = True
            context = hints.of_gradients(records, is_by_tokens)
            self._compare_gradients(judge, records, applied, context)
        else:
            self.tally.skipped.append(judge.step)
            if is_finite and not (self._has_changed_weights or self._held_back or judge.is_engine):
                # While they accumulate, ranks need not agree. That shows only once an update comes.
                try:
                    self._compare_gradients(judge, records, applied, [])
                except TrainingMismatch as error:
                    self._held_back = error
        if is_finite and result.input_gradients:
            stages = [*map(self._is_stage, records)]
            results.compare_input_gradients(judge, records, stages)
        self._compare_state(judge, records)
        self._compare_hyperparameters(judge, records)

    def _check_reference(self, judge: Judge, is_idle: bool) -> bool:
        """Check that the reference's gradients are finite, and return whether they are.

        They need not be in a step that it skipped.
        """
        gradients = [each for update in judge.result.gradients for each in update.values()]
        if not all(map(differences.is_finite, gradients)):
            if not is_idle:
                raise AssertionError(_NOT_FINITE.format(f"step {judge.step}"))
            self._has_overflowed = True
            return False
        self.tally.has_gradients = self.tally.has_gradients or any(g.any() for g in gradients)
        if not (self.tally.has_gradients or is_idle or judge.result.updates):
            raise AssertionError(_NO_GRADIENT)
        return True

    def _check_updates(self, judge: Judge, records: Records, is_idle: bool) -> None:
        stepping = [rank for rank, record in enumerate(records) if record.updates]
        self._has_seen_update |= bool(stepping)
        if is_idle and stepping:
            problem = f"{name_ranks(stepping)} called it in a step that the reference skipped"
            shared = "after an overflow all ranks must skip, as they do under ShardedGradScaler"
            judge.fail(_STEP, [problem, *([shared] if len(stepping) < len(records) else [])])
        if judge.is_engine and (is_idle or not self._has_seen_update):
            return  # its optimizer may be none of torch's
        counts, wanted = {len(each.gradients) for each in records}, len(judge.result.gradients)
        if counts != {wanted}:
            judge.fail(_STEP, [f"the ranks called it {spans(counts)} times, expected {wanted}"])

    def _compare_gradients(
        self,
        judge: Judge,
        records: Records,
        applied: Sequence[Mapping[str, Whole]],
        context: Sequence[str],
    ) -> None:
        for number, own in enumerate(judge.result.gradients):
            held = applied[number] if number < len(applied) else {}
            moment = hyperparameters.moment_of(number)
            stepped = {
                self._aliases.get(name, name)
                for record in records
                for name in record.hyperparameters.get(moment, ())
            }
            # In the order of backward, where the first wrong one is nearest to the cause.
            for name, parameter in reversed(judge.result.state[PARAMETER].items()):
                key, is_moved = Key(GRADIENT, name, number), name in own and own[name].any()
                if name in held:
                    expected = own[name] if name in own else torch.zeros_like(parameter)
                    judge.compare(key, held[name], expected, context)
                    self.tally.moved |= {name: None} if is_moved else {}
                elif is_moved and self._is_hidden(records, name, is_held=name in stepped):
                    self.tally.uncompared[label(GRADIENT, name)] = None
                elif is_moved:
                    judge.fail(key, ["no rank has one, and the reference does", *context])

    def _is_hidden(self, records: Records, name: str, is_held: bool) -> bool:
        """Whether an engine hides this parameter's gradient from the check.

        ``is_held`` says that an optimizer which the check can see has the parameter.
        """
        is_withheld = any(name in record.hidden for record in records)
        return records[0].is_engine and (is_withheld or not is_held)

    def _is_stage(self, record: StepRecord) -> bool:
        """Whether a rank lacks some layers, in a step that may not call them at all."""
        held = self._merged([record.state[PARAMETER]])
        names = (name for name, _ in self._reference.model.named_parameters())
        has_own_step = self._job.step is not None or record.is_engine
        return has_own_step and not all(name in held for name in names)

    def _compare_state(self, judge: Judge, records: Records) -> None:
        """Compare the weights, buffers and optimizer state. The reference then takes them over."""
        values: Values = {}
        for phase in (PARAMETER, BUFFER, STATE):
            wanted = judge.result.state[phase]
            held = self._merged(record.state[phase] for record in records)
            absent = [name for name in wanted if name not in held]
            hidden = [name for name in absent if self._is_hidden(records, name, phase != STATE)]
            self.tally.uncompared |= {label(phase, name): None for name in hidden}
            missing = sorted({*absent} - {*hidden}, key=absent.index)
            extra = [name for name in held if phase == PARAMETER and name not in wanted]
            if missing or extra:
                judge.fail(Key(phase, (missing or extra)[0]), _describe_names(missing, extra))
            for name in (name for name in wanted if name in held):
                key = Key(phase, name)
                whole = self._whole(judge, key, held[name])
                try:
                    judge.compare(key, whole, wanted[name])
                except TrainingMismatch as error:
                    findings = self._hyperparameters(judge, records)
                    hints.extend(error, hints.of_hyperparameters(name, findings))
                    raise
                if phase == PARAMETER and judge.step and not self._has_compared_update:
                    self._has_compared_update = not judge.before[name].equal(wanted[name])
                values[name] = whole.value
        self._reference.adopt(values)

    def _hyperparameters(self, judge: Judge, records: Records) -> Iterable[hyperparameters.Finding]:
        actual = [record.hyperparameters for record in records]
        yield from hyperparameters.compare(actual, judge.result.hyperparameters, self._aliases)
        for rank, record in enumerate(records):
            where = f"on rank {rank} {hyperparameters.AFTERWARDS}"
            yield from hyperparameters.differences(record.counters, judge.result.counters, where)

    def _compare_hyperparameters(self, judge: Judge, records: Records) -> None:
        for name, problem in self._hyperparameters(judge, records):
            self.tally.compared[HYPERPARAMETER] += 1
            if problem:
                judge.fail(Key(HYPERPARAMETER, name), [problem])
        if judge.is_engine:
            for name in judge.result.hyperparameters.get(hyperparameters.moment_of(0), ()):
                if label(GRADIENT, name) in self.tally.uncompared:
                    self.tally.uncompared[f"hyperparameters of {name}"] = None

    def _measure_sharpness(self) -> None:
        """Measure sharpness. This reruns the user's step, so do it after all comparisons."""
        while self._unmeasured:
            noise, fits = self._unmeasured.pop()
            # A step that cannot be called once more has still passed. Its figures stay infinite.
            with contextlib.suppress(Exception):
                for key, fit in fits.items():
                    figure = scale.smallest_caught(
                        fit, noise.fits(key), noise.precision, noise.bias(key)
                    )
                    self.tally.sharpness[key.name] = min(figure, self.tally.sharpness[key.name])

    def _merged(self, by_rank: Iterable[NamedPieces]) -> NamedPieces:
        return merge_ranks(by_rank, self._aliases)

    def _whole(self, judge: Judge, key: Key, pieces: Sequence[Piece]) -> Whole:
        try:
            return self._transfer.whole(pieces)
        except BadSharding as error:
            judge.fail(key, [str(error)])


def aliases_of(model: nn.Module) -> dict[str, str]:
    """The first name of each tied tensor, by all of its names."""
    first: dict[Tensor, str] = {}
    lists = model.named_parameters, model.named_buffers
    named = (pair for each in lists for pair in each(remove_duplicate=False))
    return {name: first.setdefault(tensor, name) for name, tensor in named}


def _describe_names(missing: list[str], extra: list[str]) -> list[str]:
    lines = [f"no rank holds {', '.join(missing[:8])}"] if missing else []
    if extra:
        lines.append(f"the unsharded model has no {', '.join(extra[:8])}")
        lines.append("if the sharded model has names of its own, map them with full_state=")
    return lines
