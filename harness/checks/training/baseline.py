"""Noticing that the code under test has changed the unsharded model which it is compared with.

The reference is trained last, in rank 0's process, where ``parallelize`` has already run. Whatever
that did to a global, a class, one of torch's settings or a module that ``build`` shares, it did to
the reference too, and the two would agree. So the reference is tried once before, and once after.
"""

import contextlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from harness.checks import differences, walk
from harness.checks.training.batches import forward, moved
from harness.checks.training.job import Job
from harness.checks.training.outputs import mean_square, named_outputs
from harness.checks.training.reference_run import Values, placed_model
from harness.rank import runtime
from harness.rank.world import World


class Baseline:
    """What the unsharded model computed before ``parallelize`` ran.

    Each rank's ``ShardedRun`` has one, and only rank 0's holds values.
    """

    def __init__(self, world: World, job: Job) -> None:
        self._job, self._device = job, world.device
        self._before = [] if world.rank else self._evaluate()

    def first_change(self) -> str:
        """The name of the first value that is different now, or an empty string."""
        if not self._before:
            return ""
        now = {name: value for group in self._evaluate() for name, value in group.items()}
        for group in self._before:
            # A GPU's sums need not repeat exactly, and a gradient may be all rounding noise.
            sizes = [
                differences.largest(each[differences.non_outliers(each)]) for each in group.values()
            ]
            for name, old in group.items():
                if not _is_same(now.get(name), old, max(sizes)):
                    return name
        return ""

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
