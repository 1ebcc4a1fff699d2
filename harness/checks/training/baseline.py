"""Noticing that the code under test has changed the unsharded model which it is compared with.

The reference is trained last, in rank 0's process, where ``parallelize`` has already run. Whatever
that did to a global, a class, one of torch's settings or a module that ``build`` shares, it did to
the reference too, and the two would agree. So the reference is tried once before, and once after.

A step may count its calls, so it cannot be tried before. What it can read is noted instead. If
``parallelize`` changes some of that, the step is tried at the end, with and without the change.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from harness.checks import differences, walk
from harness.checks.training.batches import forward, moved
from harness.checks.training.job import Job
from harness.checks.training.outputs import mean_square, named_outputs
from harness.checks.training.phases import label
from harness.checks.training.reference_run import (
    ReferenceRun,
    StepInputs,
    Values,
    copies,
    placed_model,
)
from harness.checks.training.shared_state import SharedState
from harness.checks.training.transfer import alone
from harness.rank import runtime
from harness.rank.world import World

__tracebackhide__ = True

_STEP_CHANGED = (
    "parallelize changed {}, and the unsharded model now trains differently, first in its {}. So "
    "it was no reference: both sides had the change. Make that change before the check, or pass a "
    "reference_step= or reference_optimizer= that does not read it."
)


class Baseline:
    """What the unsharded model computed before ``parallelize`` ran.

    Each rank's ``ShardedRun`` has one, and only rank 0's holds values.
    """

    def __init__(self, world: World, job: Job) -> None:
        self._job, self._device = job, world.device
        self._before = [] if world.rank else self._evaluate()
        self._is_ours = not world.rank
        self._state: SharedState | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Record what the block, the first call of ``parallelize``, changes."""
        job = self._job
        functions = job.reference_step or job.step, job.loss, job.scheduler, job.scaler
        if self._is_ours:
            self._state = SharedState([*functions, job.reference_optimizer or job.optimizer])
        yield
        if self._state:
            self._state.seal()

    def check_step(self, job: Job, steps: int) -> None:
        """Fail if what ``parallelize`` changed makes the reference train differently."""
        if not (self._state and self._state.changed):
            return
        try:
            # In this order, a step that merely depends on its calls so far does not show a change.
            new = self._train(job, steps)
            with self._state.as_before():
                old, old_again = self._train(job, steps), self._train(job, steps)
            new_again = self._train(job, steps)
        except Exception:  # it needs what parallelize has set up, or cannot be called again
            return
        is_steady = not (_first_difference(new, new_again) or _first_difference(old, old_again))
        if is_steady and (name := _first_difference(old, new)):
            raise AssertionError(_STEP_CHANGED.format(", ".join(self._state.changed[:5]), name))

    def _train(self, job: Job, steps: int) -> list[Values]:
        groups: list[Values] = []
        with alone():
            run = ReferenceRun(job, self._device)
            # The optimizer gets these for gradients, so that it cannot magnify rounding noise.
            fixed = [copies(dict(run.model.named_parameters()))]
            for index in range(1, steps + 1):
                by_phase: dict[str, Values] = collections.defaultdict(dict)
                for key, value in run.train(StepInputs(index, fixed)).tensors().items():
                    by_phase[key.phase][f"{label(key.phase, key.name)} at step {index}"] = value
                groups += map(_samples, by_phase.values())
        return groups

    def first_change(self) -> str:
        """The name of the first value that is different now, or an empty string."""
        return _first_difference(self._before, self._evaluate()) if self._before else ""

    def _evaluate(self) -> list[Values]:
        """Groups of values of like scale. It never calls a step, which may count its calls."""
        rank = runtime.current()
        assert rank is not None
        groups: list[Values] = []
        # The check itself reports what is wrong with build, the model or the loss.
        with contextlib.suppress(Exception), rank.interceptor.refusing("in the unsharded model."):
            model = placed_model(self._job, self._device)
            groups += _each_alone("parameter ", _samples(dict(model.named_parameters())))
            buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
            try:
                with self._job.seeded(1), torch.enable_grad():
                    self._forward_and_backward(model, groups)
            finally:
                for buffer, saved in buffers:  # build may share a module with the sharded model
                    buffer.data.copy_(saved)
        return groups

    def _forward_and_backward(self, model: nn.Module, groups: list[Values]) -> None:
        batch = moved(self._job.batches[0], next(model.parameters()).device)
        output = self._call(model, batch)
        groups += _each_alone("", _samples(named_outputs(output)))
        loss = (self._job.loss or mean_square)(output)
        groups += _each_alone("", _samples({"loss": loss}))
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(loss, [*trained.values()], allow_unused=True)
        names = (f"gradient {name}" for name in trained)
        groups.append(_samples(dict(zip(names, gradients, strict=True))))

    def _call(self, model: nn.Module, batch: object) -> object:
        try:
            return forward(model, batch)
        except Exception:  # a step may take its batch apart, most often into inputs and targets
            return model(walk.tensors_of(batch)[0])


def _first_difference(before: list[Values], after: list[Values]) -> str:
    now = {name: value for group in after for name, value in group.items()}
    for group in before:
        # A GPU's sums need not repeat exactly, and a gradient may be all rounding noise.
        sizes = [
            differences.largest(each[differences.non_outliers(each)]) for each in group.values()
        ]
        for name, old in group.items():
            if not _is_same(now.get(name), old, max(sizes)):
                return name
    return ""


def _samples(tensors: Mapping[str, Tensor | None]) -> Values:
    """Copies, on the CPU. Of a large tensor, only evenly spaced elements."""
    dense = {name: each.detach().to_dense() for name, each in tensors.items() if each is not None}
    return {name: differences.sample(each).to("cpu", copy=True) for name, each in dense.items()}


def _each_alone(prefix: str, values: Values) -> Iterable[Values]:
    return ({prefix + name: value} for name, value in values.items())


def _is_same(new: Tensor | None, old: Tensor, scale: float) -> bool:
    if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    tolerance = (
        2 * differences.rounding_error(old.dtype) * scale if differences.is_inexact(old) else 0
    )
    return not differences.differing(new, old, tolerance).any()
