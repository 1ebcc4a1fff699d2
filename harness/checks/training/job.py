"""The arguments of a training check, validated, and the parts of it that both sides run."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from harness import seeds
from harness.checks import walk
from harness.checks.training.batches import even_share, forward
from harness.checks.training.engine import Engine
from harness.checks.training.optimizers import Optimization, Parameters, UpdateWatcher, each_of
from harness.checks.training.outputs import mean_square
from harness.checks.training.signatures import asked_for, check_takes
from harness.rank.world import World

Step = Callable[..., object]
MakeOptimizer = Callable[[Parameters], Any]
Parallelize = Callable[[Any, World], nn.Module | Engine]

_LEARNING_RATE = 0.01


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of ``check_training``, and the test's seed. Every rank has the same."""

    build: Callable[[], nn.Module]
    parallelize: Parallelize
    batches: tuple[object, ...]  # one for each step, or one for all
    seed: int
    # Of every gradient. It is below 1 in the run that escapes clipping.
    shrinkage: float = dataclasses.field(default=1, kw_only=True)
    loss: Callable[[Any], Tensor] | None = None
    optimizer: MakeOptimizer | None = None
    scheduler: Callable[[Any], Any] | None = None
    scaler: Callable[[], Any] | None = None
    step: Step | None = None
    split_batch: bool | Callable[[Any, World], Any] = True
    full_state: Callable[[Any], Mapping[str, Tensor]] | None = None
    reference_step: Step | None = None
    reference_optimizer: MakeOptimizer | None = None
    precision: torch.dtype | None = None
    offloaded: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.build, nn.Module) or not callable(self.build):
            raise TypeError("build must be a function that makes the model, as in lambda: Net().")
        if isinstance(self.optimizer, Optimizer):
            raise TypeError("optimizer must be a function, as in lambda params: Adam(params).")
        if isinstance(self.scheduler, LRScheduler):
            raise TypeError(
                "scheduler must be a function, as in lambda optimizer: StepLR(optimizer, 1)."
            )
        if isinstance(self.scaler, torch.GradScaler):
            raise TypeError("scaler must be a function, as in lambda: torch.GradScaler().")
        check_takes("parallelize", self.parallelize, ["model", "world"])
        for name, parameters in {
            "loss": ["output"],
            "optimizer": ["params"],
            "reference_optimizer": ["params"],
            "scheduler": ["optimizer"],
            "scaler": [],
            "full_state": ["model"],
        }.items():
            if (function := getattr(self, name)) is not None:
                check_takes(name, function, parameters)
        for name in ("step", "reference_step"):
            if (step := getattr(self, name)) is not None:
                check_takes(name, step, ["model", "optimizer", "batch"], self.extras)
                if self.scaler and not asked_for(step, ["scaler"]):
                    raise TypeError(f"{name} must take the scaler, in a parameter named scaler.")
        if not isinstance(self.split_batch, bool):
            check_takes("split_batch", self.split_batch, ["batch", "world"])
        if self.precision is not None and not getattr(self.precision, "is_floating_point", False):
            raise TypeError(
                f"precision must be a dtype such as torch.bfloat16, not {self.precision!r}."
            )
        if self.loss and self.step and self.reference_step:
            raise TypeError("loss serves the default step, which step and reference_step replace.")
        if not all(map(walk.tensors_of, self.batches)):
            raise TypeError(
                "a batch must be a tensor, or a tuple, dict or dataclass that holds the model's "
                "tensors. Ask a tokenizer for them with return_tensors='pt'."
            )

    @property
    def extras(self) -> list[str]:
        """What a step may ask for by name."""
        return [name for name in ("scheduler", "scaler") if getattr(self, name)]

    @property
    def may_count_calls(self) -> bool:
        """Whether the step may keep state of its own, so that calling it again is not safe.

        One that always gets one batch may fetch its own data, or keep its own schedule.
        """
        return len(self.batches) == 1 and bool(self.step or self.reference_step)

    def place_of(self, index: int) -> int:
        """Return the index in ``batches`` of a step's batch. Steps count from 1."""
        return (index - 1) % len(self.batches)

    def seeded(self, purpose: object) -> contextlib.AbstractContextManager[None]:
        return seeds.seeded(seeds.derive(self.seed, purpose))

    def new_model(self, to_load_into: bool = False) -> nn.Module:
        """Build the unsharded model.

        One to load into has other random values, or what never changes would look restored.
        """
        with self.seeded("rebuild" if to_load_into else "build"):
            model = self.build()
        if not isinstance(model, nn.Module):
            raise TypeError(f"build must return a torch.nn.Module, not {model!r}.")
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError(
                "build must give real weights, which are what both sides start from. To test meta "
                "initialisation, make the meta model in parallelize and load these into it."
            )
        return model

    def new_optimizer(self, parameters: Parameters) -> Any:
        if self.optimizer is None:
            return torch.optim.SGD(parameters, lr=_LEARNING_RATE)
        made = self.optimizer(parameters)
        if not each_of(made) or not all(isinstance(each, Optimizer) for each in each_of(made)):
            raise TypeError(
                f"optimizer(params) must return an optimizer, or a list of them, not {made!r}."
            )
        return made

    def new_optimization(self, optimizer: Any) -> Optimization:
        made = Optimization(optimizer, scaler=self.scaler() if self.scaler else None)
        if self.scaler and not isinstance(made.scaler, torch.GradScaler):
            raise TypeError(f"scaler() must return a GradScaler, not {made.scaler!r}.")
        if self.scheduler:
            made.scheduler = self.scheduler(optimizer)
            if not all(hasattr(each, "step") for each in each_of(made.scheduler) or [None]):
                raise TypeError(
                    "scheduler(optimizer) must return a scheduler, or a list of them, not "
                    f"{made.scheduler!r}."
                )
        return made

    def share_of(self, batch: object, world: World) -> object:
        """This rank's part of ``batch``, a copy of the job's, which autograd can follow back."""
        if not self.split_batch:
            return batch
        with torch.enable_grad():
            if callable(self.split_batch):
                return self.split_batch(walk.copy_with(batch, Tensor.clone), world)
            return even_share(batch, world)

    def run_step(self, index: int, step: Callable[[], object]) -> tuple[Tensor | None, object]:
        """Returns the loss and the output, where the step gave them."""
        __tracebackhide__ = True
        with self.seeded(index), torch.enable_grad():
            result = step()
        loss, output = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
        if isinstance(loss, int | float):
            loss = torch.tensor(float(loss), dtype=torch.float64, device="cpu")
        if not (loss is None or (isinstance(loss, Tensor) and loss.numel() == 1)):
            raise TypeError(f"step must return its loss, (loss, output) or None, not {result!r}.")
        return loss, output

    def step_and_schedule(
        self,
        step: Step | None,
        model: nn.Module,
        optimization: Optimization,
        batch: object,
        watcher: UpdateWatcher,
    ) -> object:
        """The user's step or the default one, and then the scheduler, unless the step takes it."""
        __tracebackhide__ = True
        step = step or self._default_step
        extras = optimization.extras_for(step)
        with watcher.watching(optimization.optimizers):
            result = step(model, optimization.optimizer, batch, **extras)
        # A schedule counts updates, so a step that overflowed or only accumulated leaves it be.
        if watcher.updates and "scheduler" not in extras:
            for scheduler in each_of(optimization.scheduler):
                if isinstance(scheduler, ReduceLROnPlateau):
                    raise TypeError(
                        "ReduceLROnPlateau needs a metric. Pass a step that takes a parameter "
                        "named scheduler, and call scheduler.step(metric) there."
                    )
                scheduler.step()
        return result

    def _default_step(
        self, model: nn.Module, optimizer: object, batch: object, scaler: Any = None
    ) -> object:
        for each in each_of(optimizer):
            each.zero_grad()
        output = forward(model, batch)
        loss = (self.loss or mean_square)(output)
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise TypeError(f"loss(output) must return a tensor with one value, not {loss!r}.")
        (scaler.scale(loss) if scaler else loss).backward()
        for each in each_of(optimizer):
            scaler.step(each) if scaler else each.step()
        if scaler:
            scaler.update()
        return loss, output


# What check_training takes by keyword, and the other checks pass on.
OPTION_NAMES = tuple(
    f.name
    for f in dataclasses.fields(Job)
    if f.default is not dataclasses.MISSING and not f.kw_only
)
