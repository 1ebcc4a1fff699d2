"""Likely causes of a mismatch, as further lines of its message."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from harness import devices
from harness._compat.modules import BatchNorm
from harness._util.text import indent
from harness.checks.training.hyperparameters import Finding
from harness.checks.training.job import Job
from harness.checks.training.noise import ModelCopies
from harness.checks.training.recording import StepRecord
from harness.checks.training.reference_run import ReferenceRun, Snapshot, StepInputs, random_state
from harness.errors import TrainingMismatch

_MAY_DROP_OUT = re.compile(r"dropout|attention|^(lstm|gru|rnn_tanh|rnn_relu)$")
_TF32 = (
    "cuDNN computes this model in TF32, which rounds more than the tolerances allow for: set "
    "torch.backends.cudnn.allow_tf32 = False before the check"
)


def extend(error: TrainingMismatch, lines: Iterable[str]) -> None:
    error.args = ("\n".join([str(error), *map(indent, lines)]),)


def add(
    error: TrainingMismatch,
    job: Job,
    reference: ReferenceRun,
    copies: ModelCopies,
    start: Snapshot,
    given: StepInputs,
) -> None:
    """Add hints to ``error`` of what keeps any sharded model from matching one process."""
    if reference.drew_random_numbers:
        watcher = _DropoutWatcher(reference.device)
        with contextlib.suppress(Exception):  # a hint must not replace the error
            run = copies.ready_for(given.step, start, reference.declared)
            run.restore(start, with_optimizer_state=False)
            with watcher:
                run.train(given, is_dry=True)
        if watcher.has_run:
            extend(error, ["dropout ran, and ranks cannot match its masks: turn dropout off"])
        else:
            extend(error, ["the step draws random numbers, which may differ on a rank's share"])
    norms = (each for each in reference.model.modules() if isinstance(each, BatchNorm))
    if job.split_batch and any(norm.training for norm in norms):
        extend(error, ["the model has BatchNorm, whose statistics depend on a rank's share"])
    if devices.current().is_hardware and _uses_tf32(reference):
        extend(error, [_TF32])


def _uses_tf32(reference: ReferenceRun) -> bool:
    cudnn: Any = torch.backends.cudnn
    layers = {"conv": (nn.Conv1d, nn.Conv2d, nn.Conv3d), "rnn": (nn.RNNBase,)}
    return cudnn.is_acceptable(next(reference.model.parameters())) and any(
        isinstance(module, kinds) and getattr(cudnn, op).fp32_precision == "tf32"
        for op, kinds in layers.items()
        for module in reference.model.modules()
    )


def of_gradients(records: Sequence[StepRecord], is_by_tokens: bool) -> list[str]:
    lines = []
    if is_by_tokens:
        lines.append(
            "each rank's loss is a mean over its own tokens, and their numbers differ. Before "
            "backward, weigh it by the rank's count over the mean count of all ranks"
        )
    if any(record.counters for record in records) and not any(each.updates for each in records):
        lines.append("no rank's optimizer stepped")
    return lines


def of_hyperparameters(name: str, findings: Iterable[Finding]) -> list[str]:
    """Return a hint that names the first of a parameter's hyperparameters that differs."""
    prefix = f"{name.partition(' (')[0]} ("
    wrong = (each for each in findings if each.problem and each.name.startswith(prefix))
    return [f"hyperparameter {each.name} differs: {each.problem}" for each in wrong][:1]


class _DropoutWatcher(TorchFunctionMode):
    """Notices a function of dropout, attention or an RNN that draws random numbers."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.has_run = device, False

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if not _MAY_DROP_OUT.search(getattr(function, "__name__", "")):
            return function(*args, **(kwargs or {}))
        before = random_state(self._device)
        result = function(*args, **(kwargs or {}))
        self.has_run |= not before.equal(random_state(self._device))
        return result
