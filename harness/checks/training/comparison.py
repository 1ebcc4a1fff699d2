"""Comparing the ranks' records with the unsharded model, up to the first difference."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from harness._compat.modules import BatchNorm
from harness._util.text import indent, spans
from harness.checks import differences
from harness.checks.pieces import BadSharding, Whole, assemble
from harness.checks.training import inputs, shares, tolerances
from harness.checks.training.job import Job
from harness.checks.training.model_state import NamedPieces, merge_ranks
from harness.checks.training.phases import BUFFER, GRADIENT, LOSS, OUTPUT, PARAMETER, STATE
from harness.checks.training.recording import History, StepRecord
from harness.checks.training.reference_run import ReferenceRun, StepInputs, StepResult, Values
from harness.errors import TrainingMismatch

__tracebackhide__ = True

Pick = Callable[[StepResult], Tensor | None]


@dataclasses.dataclass(frozen=True)
class TrainingReport:
    """What a training check compared."""

    compared: dict[str, int]
    """The number of comparisons, by phase."""
    precision: torch.dtype
    """The coarsest dtype in the computation, from which the tolerances follow."""
    drowned: tuple[str, ...]
    """The same as ``unchecked_gradients``."""
    uncompared: tuple[str, ...]
    """The outputs, loss and input gradients with nothing to compare to, such as a share's mean."""

    @property
    def unchecked_gradients(self) -> tuple[str, ...]:
        """The parameters whose gradients are no larger than their rounding noise."""
        return self.drowned


class TrainingComparison:
    """Trains the reference and compares all ranks' records with it. It runs once, on rank 0."""

    def __init__(self, job: Job, device: torch.device, steps: History, subject: str) -> None:
        self._job, self._device, self._steps = job, device, steps
        self._subject = subject
        self._reference = ReferenceRun(job, device)
        self._declared = {dtype for records in steps for each in records for dtype in each.dtypes}
        self._aliases = _aliases(self._reference.model)
        self._step_inputs: list[StepInputs] = []
        self._noisy = tolerances.NoisyRuns(job, device)
        self._compared: collections.Counter[str] = collections.Counter()
        self._checked: set[str] = set()  # gradients at which a factor of 2 would have shown
        self._uncompared: dict[str, None] = {}
        self._index = 0

    def run(self) -> TrainingReport:
        result = StepResult(self._reference.state())
        start = self._compare_state(result, result)
        for records in self._steps[1:]:
            self._index += 1
            before = result
            updates = [
                self._assembled(GRADIENT, (record.gradients[number] for record in records))
                for number in range(min(len(record.gradients) for record in records))
            ]
            shapes = {name: value.shape for name, value in before.state[PARAMETER].items()}
            usable = [
                {name: w.value for name, w in update.items() if w.value.shape == shapes.get(name)}
                for update in updates
            ]
            self._step_inputs.append(StepInputs(start, usable))
            result = self._reference.train(self._index, self._step_inputs[-1])
            self._check_reference(result, records)
            self._compare_outputs(result, records)
            is_mean = self._compare_loss(result, records)
            for number, update in enumerate(updates):
                self._compare_gradients(result, number, update)
            self._compare_input_gradients(result, records, is_mean)
            start = self._compare_state(result, before)
        last = result.gradients[-1]
        unchecked = [n for n, g in last.items() if g.any() and n not in self._checked]
        return TrainingReport(
            dict(self._compared), self._precision, tuple(unchecked), tuple(self._uncompared)
        )

    # Phases

    def _check_reference(self, result: StepResult, records: Sequence[StepRecord]) -> None:
        gradients = [gradient for update in result.gradients for gradient in update.values()]
        if not all(gradient.isfinite().all() for gradient in gradients):
            raise AssertionError(
                f"the unsharded model's gradients are not finite in step {self._index}, so there "
                "is nothing to compare. Scale the batch down, or lower the learning rate."
            )
        if self._index == 1 and not any(gradient.any() for gradient in gradients):
            raise AssertionError(
                "the unsharded model has no gradient, or only zeros, when optimizer.step() is "
                "called, so there is nothing to compare. Run backward first, and on another batch "
                "if this one gives zeros. A step that updates the weights by hand must leave their "
                "gradients in place."
            )
        counts = {len(record.gradients) for record in records}
        if counts != {len(result.gradients)}:
            problem = f"the ranks called it {spans(counts)} times, expected {len(result.gradients)}"
            self._fail(STATE, "optimizer.step()", [problem])

    def _compare_outputs(self, result: StepResult, records: Sequence[StepRecord]) -> None:
        if not any(record.outputs for record in records):
            self._uncompared |= dict.fromkeys(result.outputs)
        for rank, record in enumerate(records):
            own = shares.share_of(self._job.batch, record.batch)
            if not (record.outputs and result.outputs and own):
                self._uncompared |= dict.fromkeys(record.outputs)
                continue
            for name in {**result.outputs, **record.outputs}:
                is_main = name in result.main_outputs | record.main_outputs
                if name not in result.outputs or name not in record.outputs:
                    if not is_main:
                        self._uncompared[name] = None
                        continue
                    self._fail(OUTPUT, name, [f"only one of rank {rank} and the reference has it"])
                actual = record.outputs[name]
                is_whole = actual.shape == result.outputs[name].shape and actual.ndim
                share = shares.WHOLE if is_whole and name in record.global_outputs else own

                def pick(
                    each: StepResult, n: str = name, a: Tensor = actual, s: shares.Share = share
                ) -> Tensor | None:
                    return s.select(each.outputs[n], a.shape)

                wanted = pick(result)
                if (
                    wanted is None
                    or _is_all_nan(wanted, actual)
                    or not (is_main or wanted.shape == actual.shape)
                ):
                    self._uncompared[name] = None
                else:
                    self._compare(OUTPUT, name, Whole(actual), result, pick, f"on rank {rank}")

    @functools.cached_property
    def _is_loss_reduced(self) -> bool:
        return len(self._steps) > 2 and all(map(shares.is_loss_reduced, self._steps[1:]))

    def _compare_loss(self, result: StepResult, records: Sequence[StepRecord]) -> bool | None:
        """Returns whether the ranks' losses average or add up, where that shows."""
        holders = [record for record in records if record.loss is not None]
        if result.loss is None or not holders:
            if holders or result.loss is not None:
                self._uncompared[LOSS] = None
            return None
        wanted = result.loss
        candidates = shares.combined_losses(
            [record.loss for record in holders if record.loss is not None],
            [shares.share_of(self._job.batch, record.batch) for record in holders],
        )
        if self._is_loss_reduced:
            del candidates[1:]  # each rank already reports the whole, so their sum would be wrong
        nearest = min(
            candidates, key=lambda loss: float((loss - wanted).abs().nan_to_num(math.inf))
        )
        by_rank = [None if record.loss is None else float(record.loss) for record in records]
        whole = Whole(nearest.to(wanted.dtype))
        self._compare(LOSS, LOSS, whole, result, lambda each: each.loss, f"by rank: {by_rank}")
        # A step may return another loss than the one that it ran backward on.
        if self._job.step or len(set(by_rank)) == 1 or candidates[0] == candidates[-1]:
            return None
        return nearest is candidates[0]

    def _compare_gradients(self, result: StepResult, number: int, held: dict[str, Whole]) -> None:
        # In the order of backward, where the first wrong one is nearest to the cause.
        for name, parameter in reversed(result.state[PARAMETER].items()):

            def pick(each: StepResult, name: str = name, like: Tensor = parameter) -> Tensor:
                return each.gradients[number].get(name, torch.zeros_like(like))

            if name in held:
                self._compare(GRADIENT, name, held[name], result, pick)
            elif pick(result).any():
                self._fail(GRADIENT, name, ["no rank has one, and the reference does"])

    def _compare_input_gradients(
        self, result: StepResult, records: Sequence[StepRecord], is_mean: bool | None
    ) -> None:
        for name, expected in result.input_gradients.items():
            if not all(name in record.input_gradients for record in records):
                self._uncompared[f"{GRADIENT} {name}"] = None  # split_batch detached it
                continue
            # A later stage of a pipeline never sees the batch.
            held = {
                rank: record.input_gradients[name]
                for rank, record in enumerate(records)
                if record.input_gradients[name].values is not None or not self._is_stage(record)
            }
            if expected.any() and all(own.values is None for own in held.values()):
                problem = "no rank has one, and the reference does: the input is detached"
                self._fail(GRADIENT, name, [problem])

            def pick(each: StepResult, name: str = name) -> Tensor:
                return each.input_gradients[name]

            if held:
                whole = inputs.combined(held, expected, is_mean, len(held) < len(records))
                self._compare(GRADIENT, name, whole, result, pick)

    def _is_stage(self, record: StepRecord) -> bool:
        """Whether a rank lacks some layers, in a step that may not call them at all."""
        held = merge_ranks([record.state[PARAMETER]], self._aliases)
        names = (name for name, _ in self._reference.model.named_parameters())
        return self._job.step is not None and not all(name in held for name in names)

    def _compare_state(self, result: StepResult, before: StepResult) -> Values:
        """Returns the sharded run's parameters and buffers."""
        values = {}
        for phase in (PARAMETER, BUFFER, STATE):
            held = self._assembled(phase, (each.state[phase] for each in self._steps[self._index]))
            missing = [name for name in result.state[phase] if name not in held]
            extra = [n for n in held if phase == PARAMETER and n not in result.state[phase]]
            if missing or extra:
                self._fail(phase, (missing or extra)[0], _describe_names(missing, extra))
            for name in result.state[phase]:

                def pick(each: StepResult, phase: str = phase, name: str = name) -> Tensor | None:
                    return each.state[phase].get(name)

                self._compare(phase, name, held[name], result, pick, previous=pick(before))
                values[name] = held[name].value
        return values

    def _assembled(self, phase: str, by_rank: Iterable[NamedPieces]) -> dict[str, Whole]:
        wholes = {}
        for name, pieces in merge_ranks(by_rank, self._aliases).items():
            try:
                wholes[name] = assemble(pieces)
            except BadSharding as error:
                self._fail(phase, name, [str(error)])
        return wholes

    # One tensor

    def _compare(
        self,
        phase: str,
        name: str,
        whole: Whole,
        result: StepResult,
        pick: Pick,
        context: str = "",
        previous: Tensor | None = None,
    ) -> None:
        expected = pick(result)
        assert expected is not None
        self._compared[phase] += 1
        is_weight = phase in (PARAMETER, STATE)  # which mixed precision leaves in its own dtype
        if whole.value.dtype not in (expected.dtype, *(() if is_weight else self._declared)):
            hint = "For mixed precision of your own, pass precision=."
            problem = f"it is {whole.value.dtype}, expected {expected.dtype}. {hint}"
            self._fail(phase, name, [problem])
        tolerance: Tensor | float = 0.0
        if not self._index:  # mixed precision may already have cast the buffers
            expected = expected.to(whole.value.dtype)
        elif differences.is_inexact(expected) and whole.value.shape == expected.shape:
            dtypes = [expected.dtype] if is_weight else [expected.dtype, self._precision]
            tolerance = tolerances.find(
                (whole.value, *whole.differing_replicas.values()),
                expected,
                differences.coarsest(dtypes),
                before=previous if phase == PARAMETER else None,
                noisy=map(pick, self._noisy.results(self._step_inputs, self._precision)),
                related=_related(phase, result).values(),
            )
        ranks = len(self._steps[self._index])
        if problems := differences.describe(whole, expected, tolerance, ranks):
            if self._index and previous is not None and torch.equal(whole.value, previous):
                problems.append("it has not changed since the step before")
            self._fail(phase, name, [*problems, *filter(None, [context])])
        if phase == GRADIENT and differences.differing(expected / 2, expected, tolerance).any():
            self._checked.add(name)

    @property
    def _precision(self) -> torch.dtype:
        return differences.coarsest(self._reference.dtypes | self._declared)

    def _fail(self, phase: str, name: str, problems: list[str]) -> NoReturn:
        if self._reference.drew_random_numbers:
            problems.append(
                "the model draws random numbers, which ranks cannot match: turn dropout off"
            )
        norms = (m for m in self._reference.model.modules() if isinstance(m, BatchNorm))
        if self._index and self._job.split_batch and any(norm.training for norm in norms):
            problems.append("the model has BatchNorm, whose statistics depend on a rank's share")
        moment = f"at step {self._index}" if self._index else "before training"
        label = name if phase in (OUTPUT, LOSS) or name.endswith("()") else f"{phase} {name}"
        error = TrainingMismatch(
            f"{self._subject} first differs from one process {moment}, in {label}:\n"
            + indent("\n".join(problems))
        )
        error.step, error.phase, error.name = self._index, phase, name
        raise error from None


def _related(phase: str, result: StepResult) -> Values:
    if phase == GRADIENT:
        return result.gradients[0]
    return {**result.outputs, **result.state[BUFFER]} if phase in (LOSS, BUFFER) else {}


def _is_all_nan(*tensors: Tensor) -> bool:
    return all(tensor.numel() and tensor.isnan().all() for tensor in tensors)


def _aliases(model: nn.Module) -> dict[str, str]:
    first: dict[int, str] = {}
    lists = model.named_parameters, model.named_buffers
    named = (pair for each in lists for pair in each(remove_duplicate=False))
    return {name: first.setdefault(id(tensor), name) for name, tensor in named}


def _describe_names(missing: list[str], extra: list[str]) -> list[str]:
    lines = [f"no rank holds {', '.join(missing[:8])}"] if missing else []
    if extra:
        lines.append(f"the unsharded model has no {', '.join(extra[:8])}")
        lines.append("if the sharded model has names of its own, map them with full_state=")
    return lines
