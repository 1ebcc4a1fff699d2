"""Repeating the sharded run's steps on the unsharded model.

Each step starts from the sharded run's state, and its optimizer gets the sharded run's gradients.
All of those are compared, so nothing is taken on trust, and rounding errors cannot build up from
step to step or be magnified by Adam.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.optim import Optimizer

from harness._compat.autograd import has_hooks
from harness.checks.differences import is_inexact, largest
from harness.checks.precision import RoundingWatcher
from harness.checks.training import backward, inputs
from harness.checks.training.batches import moved
from harness.checks.training.clipping import Clipping, ClippingWatcher
from harness.checks.training.hyperparameters import AFTERWARDS, Hyperparameters, moment_of
from harness.checks.training.jitter import Jitter
from harness.checks.training.job import Job
from harness.checks.training.model_state import extra_state
from harness.checks.training.optimizers import (
    Parameters,
    Settings,
    UpdateWatcher,
    parameters_of,
    settings_by_parameter,
    state_entries,
)
from harness.checks.training.outputs import main_outputs, named_outputs
from harness.checks.training.phases import BUFFER, GRADIENT, LOSS, OUTPUT, PARAMETER, STATE
from harness.checks.walk import tensors_of

Values = dict[str, Tensor]


class Key(NamedTuple):
    """Names one tensor of a step."""

    phase: str
    name: str
    update: int | None = None  # of a parameter's gradient


class StepInputs(NamedTuple):
    """What the reference takes over from the sharded run's step."""

    step: int
    gradients: Sequence[Mapping[str, Tensor]] = ()  # that it applied, in each update
    # If no rank's optimizer stepped, how much larger than the reference's their gradients may be.
    headroom: float = 0
    # Of the gradients that were Partial. Their optimizer adds the terms up in an order of its own.
    term_sizes: Sequence[Mapping[str, Tensor]] = ()


class Snapshot(NamedTuple):
    """Copies of what a step starts from, for another unsharded model to take the same step."""

    tensors: Values  # parameters and buffers
    gradients: Values
    optimizer_state: list[dict[str, Any]]  # of each optimizer, by the parameter's name


@dataclasses.dataclass
class StepResult:
    """What the unsharded model computed in one step, on the CPU."""

    state: dict[str, Values] = dataclasses.field(default_factory=dict)  # until the model changes
    updates: int = 0  # how often the optimizers stepped
    # At each update. Without one, those that the step left behind.
    gradients: list[Values] = dataclasses.field(default_factory=list)
    loss: Tensor | None = None
    outputs: Values = dataclasses.field(default_factory=dict)
    main_outputs: frozenset[str] = frozenset()
    input_gradients: Values = dataclasses.field(default_factory=dict)
    hyperparameters: Hyperparameters = dataclasses.field(default_factory=dict)
    counters: Settings = dataclasses.field(default_factory=dict)
    clipping: Clipping = dataclasses.field(default_factory=Clipping)
    backward_loss: float | None = None  # as in StepRecord

    def tensors(self) -> dict[Key, Tensor]:
        groups: list[tuple[str, int | None, Values]] = [
            (OUTPUT, None, self.outputs),
            (LOSS, None, {} if self.loss is None else {LOSS: self.loss}),
            *((GRADIENT, number, own) for number, own in enumerate(self.gradients)),
            (GRADIENT, None, self.input_gradients),
            *((phase, None, own) for phase, own in self.state.items()),
        ]
        return {Key(phase, name, n): v for phase, n, own in groups for name, v in own.items()}


class ReferenceRun:
    """The unsharded model and what trains it, on rank 0."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job = job
        self.model = placed_model(job, device)
        self._names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        if not (parameters := Parameters(self.model.parameters(), self._names)):
            raise ValueError("the model has no parameter to train.")
        self.device = parameters[0].device
        held = {p.dtype for p in parameters if is_inexact(p)}
        optimizer = (job.reference_optimizer or job.new_optimizer)(parameters)
        self._optimization = job.new_optimization(optimizer)
        if self._optimization.scaler is not None:
            self._optimization.scaler = _plain_scaler(self._optimization.scaler, self.device)
        # Of several dtypes, a coarse one counts only once the step is seen to compute in it.
        self._is_mixed = len(held) > 1
        self.dtypes = {min(held, key=lambda dtype: torch.finfo(dtype).eps)} if held else set()
        self.declared: frozenset[torch.dtype] = frozenset()  # by the sharded side
        self.drew_random_numbers = False
        self.steps_taken = 0
        _act_like_a_wrapper(self.model)

    def state(self) -> dict[str, Values]:
        """Return the parameters, buffers and optimizer state. On the CPU they are no copies."""
        extra = {} if self._job.full_state else extra_state(self.model)
        groups: dict[str, Values] = {
            PARAMETER: dict(self.model.named_parameters()),
            BUFFER: dict(self.model.named_buffers()) | extra,
            STATE: self._optimizer_state(),
        }
        return {
            phase: {name: tensor.detach().to_dense().cpu() for name, tensor in own.items()}
            for phase, own in groups.items()
        }

    def adopt(self, values: Mapping[str, Tensor]) -> None:
        """Continue from the sharded run's parameters, buffers and optimizer state."""
        for name, tensor in (self._tensors() | self._optimizer_state()).items():
            # A buffer that serves as a cache may not have grown to its size yet.
            fits = name in values and values[name].shape == tensor.shape
            if fits and tensor.layout is torch.strided:
                tensor.data.copy_(values[name])

    def snapshot(self) -> Snapshot:
        return Snapshot(
            copies(self._tensors()),
            {
                name: p.grad.detach().clone()
                for p, name in self._names.items()
                if p.grad is not None
            },
            [
                {
                    self._names[p]: copy.deepcopy(v)
                    for p, v in each.state.items()
                    if p in self._names
                }
                for each in self._optimization.optimizers
            ],
        )

    def restore(self, snapshot: Snapshot, with_optimizer_state: bool) -> None:
        self.adopt(snapshot.tensors)
        parameters = {name: parameter for parameter, name in self._names.items()}
        for name, parameter in parameters.items():
            parameter.grad = (
                snapshot.gradients[name].clone() if name in snapshot.gradients else None
            )
        states = snapshot.optimizer_state if with_optimizer_state else []
        for optimizer, state in zip(self._optimization.optimizers, states, strict=False):
            optimizer.state.update({parameters[n]: copy.deepcopy(v) for n, v in state.items()})

    def share_memory_with(self, other: "ReferenceRun") -> None:
        """Use the parameters' memory of ``other``, and drop the gradients and optimizer state.

        Between steps that each begin with ``restore``, this run then holds next to nothing.
        """
        for parameter, theirs in zip(self._names, other._names, strict=True):
            parameter.data, parameter.grad = theirs.data, None
        for optimizer in self._optimization.optimizers:
            optimizer.state.clear()

    def train(
        self, given: StepInputs, jitter: Jitter | None = None, is_dry: bool = False
    ) -> StepResult:
        """Take one step, and return what it computed.

        In a dry step the optimizers see no gradients, which saves their time and memory.
        """
        __tracebackhide__ = True
        scaler = self._optimization.scaler
        clipping = ClippingWatcher(
            self._names, given.step, 1 if scaler is None else scaler.get_scale()
        )
        step = _Step(self._names, self._optimization.optimizers, given, jitter, is_dry, clipping)
        watcher = UpdateWatcher(step.before_update, step.after_update)
        batch = moved(self._job.batches[self._job.place_of(given.step)], self.device)
        sources, rounding = inputs.differentiable(batch), RoundingWatcher()
        function = self._job.reference_step or self._job.step

        def watching_randomness() -> object:
            before = random_state(self.device)
            result = self._job.step_and_schedule(
                function, self.model, self._optimization, batch, watcher
            )
            self.drew_random_numbers |= not torch.equal(before, random_state(self.device))
            return result

        with contextlib.ExitStack() as stack:
            self._add_hooks(stack, given.headroom, jitter)
            if self._is_mixed and not (jitter or is_dry):
                stack.enter_context(rounding)
            if (function or any(map(has_hooks, self._names))) and not (jitter or is_dry):
                stack.enter_context(clipping.watching())
            losses = stack.enter_context(backward.watching(self._job.shrinkage, bool(sources)))
            loss, output = self._job.run_step(given.step, watching_randomness)
        self.dtypes |= rounding.seen
        self.steps_taken = given.step
        result = step.finish()
        afterwards = settings_by_parameter(self._optimization.optimizers)
        result.hyperparameters[AFTERWARDS] = step.by_name(afterwards)
        return dataclasses.replace(
            result,
            state={} if is_dry else self.state(),
            loss=None if loss is None else loss.detach().cpu().reshape(()),
            outputs=copies(named_outputs(output)),
            main_outputs=main_outputs(output),
            input_gradients=copies(
                {n: torch.zeros_like(t) if t.grad is None else t.grad for n, t in sources.items()}
            ),
            counters=self._optimization.counters(),
            clipping=clipping.found,
            backward_loss=backward.total(losses),
        )

    def _tensors(self) -> Values:
        return dict((*self.model.named_parameters(), *self.model.named_buffers()))

    def _optimizer_state(self) -> Values:
        return {
            f"{name} ({key})": torch.as_tensor(value)
            for parameter, name in self._names.items()
            for optimizer in self._optimization.optimizers
            for key, value in state_entries(optimizer.state.get(parameter, {})).items()
        }

    def _add_hooks(
        self, stack: contextlib.ExitStack, headroom: float, jitter: Jitter | None
    ) -> None:
        def overflow_like_the_ranks(gradient: Tensor) -> Tensor:
            # A mean over a rank's few rows has larger gradients than that over all. So ranks
            # rightly overflow, and skip a step, at a loss scale where one process just does not.
            if gradient is None or torch.float16 not in self.dtypes | self.declared:
                return gradient
            is_near = largest(gradient.to_dense()) * headroom > torch.finfo(torch.float16).max
            return gradient * torch.inf if is_near else gradient

        def after_layer(module: nn.Module, arguments: object, output: object) -> object:
            tensors = [tensor for tensor in tensors_of(output) if is_inexact(tensor)]
            self.dtypes.update(tensor.dtype for tensor in tensors)
            for tensor in tensors:
                if headroom and tensor.grad_fn:
                    tensor.register_hook(overflow_like_the_ranks)
            return jitter.of_layer(output) if jitter else None

        for module in self.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(after_layer))
        for parameter in self._names:
            if headroom and parameter.requires_grad:
                stack.enter_context(parameter.register_hook(overflow_like_the_ranks))


class _Step:
    """Takes the reference's gradients at each update of one step, and puts in the sharded run's."""

    def __init__(
        self,
        names: Mapping[Tensor, str],
        optimizers: Sequence[Optimizer],
        given: StepInputs,
        jitter: Jitter | None,
        is_dry: bool,
        clipping: ClippingWatcher,
    ) -> None:
        self._clipping = clipping
        self._names, self._given, self._jitter, self._is_dry = names, given, jitter, is_dry
        owned = {parameter for each in optimizers for parameter in parameters_of(each)}
        self._unowned = [parameter for parameter in names if parameter not in owned]
        self._result = StepResult()
        self._withheld: Values = {}
        # The weights are off for forward and backward only, so that the update is the true one.
        self._offsets: dict[Tensor, Tensor] = {}
        if jitter:
            self._offsets = {p: jitter.perturbed(p.data) - p.data for p in names if is_inexact(p)}
        for parameter, offset in self._offsets.items():
            parameter.data += offset

    def before_update(self, optimizer: Optimizer, number: int) -> None:
        self._restore_weights()
        result, parameters = self._result, parameters_of(optimizer)
        if number == result.updates:
            parameters += self._unowned
            result.updates += 1
            result.gradients.append({})
        settings = self.by_name(settings_by_parameter([optimizer]))
        result.hyperparameters.setdefault(moment_of(number), {}).update(settings)
        theirs = self._given.gradients[number] if number < len(self._given.gradients) else {}
        for parameter in parameters:
            if (own := parameter.grad) is None or (name := self._names.get(parameter)) is None:
                continue
            result.gradients[number] |= copies({name: own})
            self._clipping.applied({name: result.gradients[number][name]})
            if self._is_dry:
                self._withheld[name], parameter.grad = own, None
            elif name in theirs and theirs[name].shape == own.shape:
                given = theirs[name].to(own.device, own.dtype, copy=True)
                if self._jitter and is_inexact(given):
                    sizes = self._given.term_sizes[number].get(name)
                    given = self._jitter.perturbed(given, torch.finfo(own.dtype).eps, sizes)
                parameter.grad = given.sparse_mask(own.coalesce()) if own.is_sparse else given

    def after_update(self) -> None:
        for parameter, name in self._names.items():
            if name in self._withheld:
                parameter.grad = self._withheld.pop(name)

    def finish(self) -> StepResult:
        self._restore_weights()
        if not self._result.updates:  # it was skipped, or the step updates the weights by itself
            self._result.gradients = [copies({name: p.grad for p, name in self._names.items()})]
            self._clipping.applied(self._result.gradients[0])
        return self._result

    def by_name(self, settings: Mapping[Tensor, Settings]) -> dict[str, list[Settings]]:
        return {name: [settings[p]] for p, name in self._names.items() if p in settings}

    def _restore_weights(self) -> None:
        while self._offsets:
            parameter, offset = self._offsets.popitem()
            parameter.data -= offset


def copies(tensors: Mapping[str, Tensor | None]) -> Values:
    return {
        name: tensor.detach().to_dense().to("cpu", copy=True)
        for name, tensor in tensors.items()
        if tensor is not None
    }


def random_state(device: torch.device) -> Tensor:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return torch.cat(states)


def placed_model(job: Job, device: torch.device) -> nn.Module:
    model = job.new_model()
    if device.type != "cpu" and not job.offloaded:  # for the same kernels and autocast
        # With the plain tensors that to() leaves behind, which parallelize may move by hand.
        for module in model.to(device).modules():
            plain = {name: v for name, v in vars(module).items() if type(v) is Tensor and v.ndim}
            vars(module).update({name: tensor.to(device) for name, tensor in plain.items()})
    return model


def _plain_scaler(scaler: torch.GradScaler, device: torch.device) -> torch.GradScaler:
    """Return a plain ``GradScaler`` with the same settings. FSDP's subclass would communicate."""
    if not isinstance(scaler, ShardedGradScaler):
        return scaler
    plain = torch.GradScaler(device.type, enabled=scaler.is_enabled())
    plain.load_state_dict(scaler.state_dict())
    return plain


def _act_like_a_wrapper(model: nn.Module) -> None:
    """Give the model the methods of DDP and FSDP, so that one step function serves both sides."""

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
