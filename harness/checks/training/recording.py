"""Training the sharded model, and copying this rank's tensors at each phase of a step."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness._compat.wrappers import declared_dtypes, declares_offload, inner_optimizer
from harness.checks import agreement, walk
from harness.checks.pieces import gathered, pieces_of
from harness.checks.training import inputs
from harness.checks.training.baseline import Baseline
from harness.checks.training.job import (
    Job,
    MakeOptimizer,
    at_each_update,
    main_outputs,
    moved,
    named_outputs,
)
from harness.checks.training.model_state import ModelState, NamedPieces
from harness.checks.training.phases import BUFFER, GRADIENT, PARAMETER, STATE
from harness.rank.world import World

__tracebackhide__ = True


@dataclasses.dataclass
class StepRecord:
    """One rank's record of one step. Step 0 is the state before training."""

    state: dict[str, NamedPieces]  # after the step, by phase
    gradients: list[NamedPieces] = dataclasses.field(
        default_factory=list
    )  # at each optimizer.step()
    loss: Tensor | None = None
    outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    global_outputs: frozenset[str] = frozenset()  # DTensors, which may span the whole batch
    batch: object = None  # this rank's share
    dtypes: frozenset[torch.dtype] = frozenset()  # that mixed precision declares
    hyperparameters: dict[str, object] = dataclasses.field(default_factory=dict)
    main_outputs: frozenset[str] = frozenset()  # not numbers, nor an inner object's attributes
    input_gradients: dict[str, inputs.InputGradient] = dataclasses.field(default_factory=dict)


History = list[Sequence[StepRecord]]  # by step, then by rank


class ShardedRun:
    """The sharded model and its optimizer. A check makes one on each rank, and calls all alike."""

    def __init__(
        self,
        world: World,
        job: Job,
        *,
        to_load_into: bool = False,
        baseline: Baseline | None = None,
    ) -> None:
        """``baseline`` is that of an earlier run, whose ``parallelize`` has already been called."""
        self.world, self.job = world, job
        self._whole_batch = moved(job.batch)
        self._batch = job.share_of(self._whole_batch, world)
        unsharded = job.new_model(to_load_into)
        self.baseline = baseline or Baseline(world, job)
        buffer_names = {name for name, _ in unsharded.named_buffers(remove_duplicate=False)}
        self.model = job.parallelize(unsharded, world)
        if not isinstance(self.model, nn.Module):
            raise TypeError(
                f"parallelize must return the model, on world.device, not {self.model!r}."
            )
        self._model_state = ModelState(self.model, job.full_state, buffer_names)
        self._dtypes = frozenset(filter(None, (*declared_dtypes(self.model), job.precision)))
        self._devices = {str(world.device), ""}
        if job.offloaded or declares_offload(self.model):
            self._devices.add("cpu")
        self.optimizer = job.new_optimizer(self.model.parameters())
        self.plain_optimizer = self._unwrap_zero()

    def _unwrap_zero(self) -> MakeOptimizer | None:
        """How to make what ZeRO wraps, since ZeRO itself would communicate."""
        if (inner := inner_optimizer(self.optimizer)) is None:
            return None
        places = {parameter: index for index, parameter in enumerate(self.model.parameters())}
        groups = [(dict(g), [places[p] for p in g["params"]]) for g in self.optimizer.param_groups]
        return lambda parameters: inner(
            [{**group, "params": [parameters[i] for i in own]} for group, own in groups]
        )

    def collect(self, records: list[StepRecord]) -> History:
        """All ranks' records, on rank 0. The other ranks get none."""
        return list(zip(*self.world.gather(records, dst=0), strict=True))

    def record_state(self, moment: str = "before training") -> StepRecord:
        return self._check_devices(StepRecord(self._state(), dtypes=self._dtypes), {}, moment)

    def train(self, index: int) -> StepRecord:
        gradients: list[NamedPieces] = []
        batch = moved(self._batch, self.world.device)
        used = walk.tensors_of(batch)  # now, since the step may take its batch apart
        with at_each_update(
            self.optimizer, lambda: gradients.append(self._model_state.gradients())
        ):
            loss, output = self.job.run_step(
                self.job.step, index, self.model, self.optimizer, batch
            )
        results = named_outputs(output)
        outputs = {name: pieces_of(gathered(tensor)) for name, tensor in results.items()}
        record = StepRecord(
            self._state(),
            gradients or [self._model_state.gradients()],
            None if loss is None else pieces_of(gathered(loss))[0].values.reshape(()),
            {name: pieces[0].values for name, pieces in outputs.items()},
            frozenset(name for name, tensor in results.items() if isinstance(tensor, DTensor)),
            moved(self._batch),
            self._dtypes,
            main_outputs=main_outputs(output),
            input_gradients=inputs.whole_batch_gradients(self._whole_batch, self._batch, used),
        )
        # A number has no device, and an object may keep a table on the CPU.
        placed = {name: own for name, own in outputs.items() if name in record.main_outputs}
        return self._check_devices(record, placed, f"in step {index}")

    def _state(self) -> dict[str, NamedPieces]:
        # full_state maps only tensors, so under it the extra state has no unsharded names.
        extra = {} if self.job.full_state else self._model_state.extra_state()
        return {
            PARAMETER: self._model_state.parameters(),
            BUFFER: self._model_state.buffers() | extra,
            STATE: self._model_state.optimizer_state(self.optimizer),
        }

    def _check_devices(self, record: StepRecord, outputs: NamedPieces, moment: str) -> StepRecord:
        record.hyperparameters = self._model_state.hyperparameters(self.optimizer)
        phases = [("", outputs), *((GRADIENT, named) for named in record.gradients)]
        if self.job.full_state is None:
            phases += record.state.items()
        else:  # what it returns are copies, which may be anywhere
            own = ModelState(self.model)
            phases[1:] = [(PARAMETER, own.parameters()), (BUFFER, own.buffers())]
            phases += [(GRADIENT, own.gradients()), (STATE, own.optimizer_state(self.optimizer))]
        strays = [
            f"{phase} {name} is on {piece.device}, expected {self.world.device}".strip()
            for phase, named in phases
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
