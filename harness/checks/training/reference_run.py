"""Repeating the sharded run's steps on the unsharded model.

Each step starts from the sharded run's weights, and its optimizer gets the sharded run's gradients.
Both have been compared by then, so nothing is taken on trust, and rounding errors cannot build up
from step to step or be magnified by Adam.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness._compat.pytree import tree_map_only
from harness.checks.differences import is_inexact
from harness.checks.precision import RoundingWatcher
from harness.checks.training import inputs
from harness.checks.training.job import Job, at_each_update, main_outputs, moved, named_outputs
from harness.checks.training.model_state import extra_state
from harness.checks.training.phases import BUFFER, PARAMETER, STATE
from harness.checks.walk import tensors_of

Values = dict[str, Tensor]


@dataclasses.dataclass
class StepInputs:
    """The weights that the sharded run began a step with, and the gradients that it applied."""

    start: Mapping[str, Tensor]
    gradients: Sequence[Mapping[str, Tensor]]


@dataclasses.dataclass
class StepResult:
    """What the unsharded model computed in one step, as copies on the CPU."""

    state: dict[str, Values]
    gradients: list[Values] = dataclasses.field(default_factory=list)
    loss: Tensor | None = None
    outputs: Values = dataclasses.field(default_factory=dict)
    main_outputs: frozenset[str] = frozenset()
    input_gradients: Values = dataclasses.field(default_factory=dict)


class ReferenceRun:
    """The unsharded model and its optimizer, on rank 0. The comparison owns it.

    With ``jitter``, every weight and every layer's output and gradient has that relative error.
    Rounding in another order does the same to them, so such runs measure the noise.
    """

    def __init__(self, job: Job, device: torch.device, jitter: float = 0, seed: int = 0) -> None:
        self._job, self._jitter = job, jitter
        self._generator = torch.Generator().manual_seed(seed)
        self.model = placed_model(job, device)
        if not (parameters := list(self.model.parameters())):
            raise ValueError("the model has no parameter to train.")
        self._device = parameters[0].device
        self._optimizer = (job.reference_optimizer or job.new_optimizer)(parameters)
        held = {p.dtype for p in parameters if is_inexact(p)}
        # Of several dtypes, a coarse one counts only once the step is seen to compute in it.
        self._is_mixed = len(held) > 1
        self.dtypes = {min(held, key=lambda dtype: torch.finfo(dtype).eps)} if held else set()
        self.drew_random_numbers = False
        for module in self.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(self._after_layer)
        _act_like_a_wrapper(self.model)

    def state(self) -> dict[str, Values]:
        state = {
            f"{name} ({key})": torch.as_tensor(value)
            for name, parameter in self.model.named_parameters()
            for key, value in self._optimizer.state.get(parameter, {}).items()
            if isinstance(value, Tensor | int | float)
        }
        extra = {} if self._job.full_state else extra_state(self.model)
        return {
            PARAMETER: copies(dict(self.model.named_parameters())),
            BUFFER: copies(dict(self.model.named_buffers()) | extra),
            STATE: copies(state),
        }

    def train(self, index: int, given: StepInputs) -> StepResult:
        __tracebackhide__ = True
        parameters = dict(self.model.named_parameters())
        for name, tensor in (*parameters.items(), *self.model.named_buffers()):
            if name in given.start:
                tensor.data.copy_(given.start[name])
        offsets = {p: self._perturbed(p.data) - p.data for p in parameters.values() if self._jitter}
        for parameter, offset in offsets.items():
            parameter.data += offset
        gradients: list[Values] = []

        def take_gradients() -> None:
            while offsets:
                parameter, offset = offsets.popitem()
                parameter.data -= offset
            gradients.append(copies({n: p.grad for n, p in parameters.items()}))
            for theirs in given.gradients[len(gradients) - 1 : len(gradients)]:
                self._replace_gradients(parameters, theirs)

        step = self._job.reference_step or self._job.step or self._job.default_step

        def watching_randomness(*arguments: Any) -> object:
            before = self._random_state()
            result = step(*arguments)
            self.drew_random_numbers |= not torch.equal(before, self._random_state())
            return result

        batch = moved(self._job.batch, self._device)
        sources, watcher = inputs.differentiable(batch), RoundingWatcher()
        is_watched = self._is_mixed and not self._jitter
        with (
            at_each_update(self._optimizer, take_gradients),
            watcher if is_watched else contextlib.nullcontext(),
        ):
            loss, output = self._job.run_step(
                watching_randomness, index, self.model, self._optimizer, batch
            )
        self.dtypes |= watcher.seen
        if not gradients:  # the step updates the weights by itself
            take_gradients()
        loss = None if loss is None else loss.detach().cpu().reshape(())
        return StepResult(
            self.state(),
            gradients,
            loss,
            copies(named_outputs(output)),
            main_outputs(output),
            copies(
                {n: torch.zeros_like(t) if t.grad is None else t.grad for n, t in sources.items()}
            ),
        )

    def _random_state(self) -> Tensor:
        states = [torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return torch.cat(states)

    def _replace_gradients(
        self, parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
    ) -> None:
        for name, parameter in parameters.items():
            if (own := parameter.grad) is not None and name in gradients:
                theirs = gradients[name].to(own.device, own.dtype, copy=True)
                if self._jitter and is_inexact(theirs):
                    theirs = self._perturbed(theirs, torch.finfo(own.dtype).eps)
                parameter.grad = theirs.sparse_mask(own.coalesce()) if own.is_sparse else theirs

    def _after_layer(self, module: nn.Module, arguments: object, output: object) -> object:
        self.dtypes.update(tensor.dtype for tensor in tensors_of(output) if is_inexact(tensor))
        if not self._jitter:
            return None

        def perturb(tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                tensor = self._perturbed(tensor)
                tensor.register_hook(self._perturbed)
            return tensor

        # Not walk.copy_with: an object in the output, such as a cache, must stay the same one.
        return tree_map_only(Tensor, perturb, output)

    def _perturbed(self, tensor: Tensor, error: float = 0) -> Tensor:
        if tensor is None or not is_inexact(tensor) or tensor.layout is not torch.strided:
            return tensor
        draws = torch.rand(tensor.shape, generator=self._generator, device="cpu") * 2 - 1
        errors = (draws * (error or self._jitter)).to(tensor.device)
        change = tensor.detach().nan_to_num(0, 0, 0) * errors
        return (tensor + change).to(tensor.dtype)


def copies(tensors: Mapping[str, Tensor | None]) -> Values:
    return {
        name: tensor.detach().to_dense().to("cpu", copy=True)
        for name, tensor in tensors.items()
        if tensor is not None
    }


def placed_model(job: Job, device: torch.device) -> nn.Module:
    model = job.new_model()
    if device.type != "cpu" and not job.offloaded:  # for the same kernels and autocast
        # With the plain tensors that to() leaves behind, which parallelize may move by hand.
        for module in model.to(device).modules():
            plain = {name: v for name, v in vars(module).items() if type(v) is Tensor and v.ndim}
            vars(module).update({name: tensor.to(device) for name, tensor in plain.items()})
    return model


def _act_like_a_wrapper(model: nn.Module) -> None:
    """So that one step function serves both sides."""

    @contextlib.contextmanager
    def no_sync() -> Iterator[None]:
        yield

    for name, method in {
        "no_sync": no_sync,
        "set_requires_gradient_sync": lambda *_, **__: None,
        "clip_grad_norm_": functools.partial(nn.utils.clip_grad_norm_, list(model.parameters())),
    }.items():
        if not hasattr(model, name):
            vars(model)[name] = method
