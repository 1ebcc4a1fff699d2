"""Training the sharded model, and copying this rank's tensors at each phase of a step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from harness._compat.wrappers import declared_dtypes, declares_offload, inner_optimizer
from harness.checks import agreement, walk
from harness.checks.pieces import gathered, pieces_of
from harness.checks.training import backward, inputs, shares
from harness.checks.training.baseline import Baseline
from harness.checks.training.batches import moved
from harness.checks.training.engine import Engine
from harness.checks.training.hyperparameters import AFTERWARDS, Hyperparameters, moment_of
from harness.checks.training.job import Job, MakeOptimizer
from harness.checks.training.model_state import ModelState, NamedPieces
from harness.checks.training.optimizers import (
    Optimization,
    Parameters,
    Settings,
    UpdateWatcher,
    parameters_of,
    settings_by_parameter,
)
from harness.checks.training.outputs import main_outputs, named_outputs
from harness.checks.training.phases import BUFFER, GRADIENT, PARAMETER, STATE
from harness.rank.world import World

__tracebackhide__ = True


@dataclasses.dataclass
class StepRecord:
    """One rank's record of one step, or only of its state, as before training."""

    index: int
    state: dict[str, NamedPieces]  # after the step, by phase
    dtypes: frozenset[torch.dtype]  # that mixed precision declares
    hyperparameters: Hyperparameters
    counters: Settings  # of the schedulers and the scaler
    hidden: frozenset[str]  # the parameters that full_state cannot reach
    is_engine: bool
    updates: int = 0  # how often the optimizers stepped
    # At each update. Without one, those that the step left behind.
    gradients: list[NamedPieces] = dataclasses.field(default_factory=list)
    loss: Tensor | None = None
    outputs: NamedPieces = dataclasses.field(default_factory=dict)  # each in one piece
    global_outputs: frozenset[str] = frozenset()  # DTensors, which may span the whole batch
    main_outputs: frozenset[str] = frozenset()  # not numbers, nor an inner object's attributes
    share_info: shares.ShareInfo = shares.NO_INFO  # of the batch
    input_gradients: dict[str, inputs.InputGradient] = dataclasses.field(default_factory=dict)
    # The sum of the losses that it ran backward from. Only input gradients and shrinking need it.
    backward_loss: float | None = None

    def tensors(self) -> list[NamedPieces]:
        return [*self.state.values(), *self.gradients, self.outputs]


@dataclasses.dataclass
class _Update:
    """What the optimizers were about to apply."""

    settings: dict[Tensor, Settings] = dataclasses.field(default_factory=dict)
    gradients: NamedPieces = dataclasses.field(default_factory=dict)
    unnamed: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict)  # for full_state


class ShardedRun:
    """The sharded model and what trains it. A check makes one on each rank, and calls all alike."""

    def __init__(
        self,
        world: World,
        job: Job,
        *,
        to_load_into: bool = False,
        baseline: Baseline | None = None,
    ) -> None:
        """Build and parallelize the model.

        ``baseline`` is that of an earlier run, whose ``parallelize`` has already been called.
        """
        self.world, self.job = world, job
        self._batches = [moved(batch) for batch in job.batches]
        self._shares = [job.share_of(batch, world) for batch in self._batches]
        unsharded = job.new_model(to_load_into)
        self.baseline = baseline or Baseline(world, job)
        buffer_names = {name for name, _ in unsharded.named_buffers(remove_duplicate=False)}
        with contextlib.nullcontext() if baseline else self.baseline.watching():
            made = job.parallelize(unsharded, world)
        self.engine = made if isinstance(made, Engine) else None
        self.model = made.model if isinstance(made, Engine) else made
        if not isinstance(self.model, nn.Module):
            raise TypeError(
                "parallelize must return the model, on world.device, or a harness.Engine, not "
                f"{self.model!r}."
            )
        is_wrapped = self.engine and any(each is unsharded for each in self.model.modules())
        self.model_state = ModelState(
            self.model,
            (self.engine and self.engine.full_state) or job.full_state,
            buffer_names,
            unsharded if is_wrapped else None,
        )
        self._dtypes = frozenset(filter(None, (*declared_dtypes(self.model), job.precision)))
        self._devices = {str(world.device), ""}
        if job.offloaded or declares_offload(self.model):
            self._devices.add("cpu")
        self.optimization = Optimization()
        self.plain_optimizer: MakeOptimizer | None = None
        if not self.engine:
            parameters = Parameters(self.model.parameters(), self.model_state.names())
            optimizer = job.new_optimizer(parameters)
            self.plain_optimizer = self._unwrap_zero(optimizer)
            self.optimization = job.new_optimization(optimizer)
        # By owner. An engine's show only as they step.
        self._optimizers = {p: o for o in self.optimization.optimizers for p in parameters_of(o)}

    def _unwrap_zero(self, optimizer: Optimizer) -> MakeOptimizer | None:
        """Return a factory for what ZeRO wraps, since ZeRO itself would communicate."""
        if (inner := inner_optimizer(optimizer)) is None:
            return None
        places = {parameter: index for index, parameter in enumerate(self.model.parameters())}
        groups = [(dict(g), [places[p] for p in g["params"]]) for g in optimizer.param_groups]
        return lambda parameters: inner(
            [{**group, "params": [parameters[i] for i in own]} for group, own in groups]
        )

    def record_state(self, index: int = 0, moment: str = "before training") -> StepRecord:
        return self._check_devices(self._record(index, []), moment)

    def train(
        self,
        index: int,
        around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> StepRecord:
        """Take one step and record it.

        ``around`` encloses the step itself, without the recording.
        """
        place = self.job.place_of(index)
        whole, share = self._batches[place], self._shares[place]
        batch = moved(share, self.world.device)
        used = walk.tensors_of(batch)  # now, since the step may take its batch apart
        updates: list[_Update] = []
        watcher = UpdateWatcher(functools.partial(self._before_update, updates))
        has_input_gradients = any(each.requires_grad for each in used)
        with around(), backward.watching(self.job.shrinkage, has_input_gradients) as losses:
            loss, output = self.job.run_step(index, lambda: self._step(batch, watcher))
        results = named_outputs(output)
        outputs = {name: pieces_of(gathered(tensor)) for name, tensor in results.items()}
        record = dataclasses.replace(
            self._record(index, updates),
            updates=len(updates),
            gradients=[*map(self._gradients_of, updates)],
            loss=None if loss is None else pieces_of(gathered(loss))[0].values.reshape(()),
            outputs=outputs,
            global_outputs=frozenset(n for n, t in results.items() if isinstance(t, DTensor)),
            main_outputs=main_outputs(output),
            share_info=shares.info_of(whole, share),
            input_gradients=inputs.whole_batch_gradients(whole, share, used),
            backward_loss=backward.total(losses),
        )
        if self.engine:
            self._drop_what_is_out_of_reach(record)
        elif not updates:
            record.gradients = [self.model_state.named(self._gradients_left())]
        return self._check_devices(record, f"in step {index}")

    def _step(self, batch: object, watcher: UpdateWatcher) -> object:
        if self.engine is None:
            job = self.job
            return job.step_and_schedule(job.step, self.model, self.optimization, batch, watcher)
        with watcher.watching(None):
            return self.engine.step(batch)

    def _before_update(self, updates: list[_Update], optimizer: Optimizer, number: int) -> None:
        owners = parameters_of(optimizer)
        self._optimizers |= dict.fromkeys(owners, optimizer)
        if number == len(updates):
            updates.append(_Update())
            if not self.engine:  # a parameter that no optimizer has may still have a gradient
                owners += [each for each in self.model_state.owners if each not in self._optimizers]
        update = updates[number]
        update.settings |= settings_by_parameter([optimizer])
        gradients = {owner: owner.grad for owner in owners if owner.grad is not None}
        if self.model_state.full_state is None:
            update.gradients |= self.model_state.named(gradients)
        else:  # which needs all of them at once, and the optimizers at rest
            update.unnamed |= {owner: each.detach().clone() for owner, each in gradients.items()}

    def _gradients_of(self, update: _Update) -> NamedPieces:
        if self.model_state.full_state is None:
            return update.gradients
        return self.model_state.named({**dict.fromkeys(self._optimizers), **update.unnamed})

    def _gradients_left(self) -> dict[Tensor, Tensor | None]:
        return {owner: owner.grad for owner in self.model_state.owners}

    def _optimizer_state(self) -> dict[Tensor, dict[str, object]]:
        # ZeRO keeps its share in another optimizer.
        return {
            owner: getattr(optimizer, "optim", optimizer).state.get(owner, {})
            for owner, optimizer in self._optimizers.items()
        }

    def _record(self, index: int, updates: list[_Update]) -> StepRecord:
        model = self.model_state
        # full_state maps only tensors, so under it the extra state has no unsharded names.
        extra = {} if model.full_state else model.extra_state()
        state = {
            PARAMETER: model.parameters(),
            BUFFER: model.buffers() | extra,
            STATE: model.optimizer_state(self._optimizer_state()),
        }
        settings = {moment_of(number): each.settings for number, each in enumerate(updates)}
        if not self.engine:  # whose scheduler may step at another time than the reference's
            settings[AFTERWARDS] = settings_by_parameter(self.optimization.optimizers)
        return StepRecord(
            index,
            state,
            self._dtypes,
            {moment: model.labels(by_owner) for moment, by_owner in settings.items()},
            self.optimization.counters(),
            frozenset(model.hidden),
            self.engine is not None,
        )

    def _drop_what_is_out_of_reach(self, record: StepRecord) -> None:
        """Drop the tensors that no optimizer steps.

        For those, ``full_state`` has gathered nothing.
        """
        for number, named in enumerate(record.gradients):
            reached = record.hyperparameters[moment_of(number)]
            record.gradients[number] = {n: own for n, own in named.items() if n in reached}
        reached = self.model_state.labels(dict.fromkeys(self._optimizers, Settings()))
        state = record.state[STATE].items()
        record.state[STATE] = {n: own for n, own in state if n.partition(" (")[0] in reached}

    def _check_devices(self, record: StepRecord, moment: str) -> StepRecord:
        strays = [
            f"{phase} {name} is on {piece.device}, expected {self.world.device}".strip()
            for phase, named in self._placed(record)
            for name, pieces in named.items()
            for piece in pieces
            if piece.device not in self._devices
        ]
        heading = (
            f"tensors are on the wrong device {moment}. parallelize must place the model on "
            "world.device; for offloading of your own, pass offloaded=True"
        )
        agreement.fail_together(self.world, heading, strays[:3])
        return record

    def _placed(self, record: StepRecord) -> Iterator[tuple[str, NamedPieces]]:
        # A number has no device, and an object may keep a table on the CPU.
        yield "", {name: own for name, own in record.outputs.items() if name in record.main_outputs}
        if self.model_state.full_state is None:
            yield from ((GRADIENT, named) for named in record.gradients)
            yield from record.state.items()
        else:  # what it returns are copies, which may be anywhere
            own = self.model_state.unmapped()
            yield PARAMETER, own.parameters()
            yield BUFFER, own.buffers()
            yield GRADIENT, own.named(self._gradients_left())
            yield STATE, own.optimizer_state(self._optimizer_state())
