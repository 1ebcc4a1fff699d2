"""``check_checkpoint``."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as state_dicts
from torch.optim import Optimizer

from harness import seeds, spawn
from harness._util import scratch
from harness.checks import agreement
from harness.checks.training import restoring
from harness.checks.training.comparison import TrainingReport
from harness.checks.training.job import OPTION_NAMES, Job, check_steps, moved
from harness.checks.training.recording import History, ShardedRun
from harness.checks.training.reporting import compare_run, warn_of_unchecked
from harness.errors import HarnessError
from harness.options import parse_options
from harness.rank import runtime
from harness.rank.world import World

__tracebackhide__ = True

Transfer = Callable[[Any, Optimizer, Path], object]

# By parameter name, since the groups of pipeline stages would otherwise share their keys.
_OPTIONS = state_dicts.StateDictOptions(flatten_optimizer_state_dict=True)


def check_checkpoint(
    build: Callable[[], nn.Module],
    parallelize: Callable[[Any, World], nn.Module],
    batch: object,
    *,
    world_size: int,
    load_world_size: int,
    steps: int = 4,
    save_after: int | None = None,
    save: Transfer | None = None,
    load: Transfer | None = None,
    folder: str | os.PathLike[str] | None = None,
    **options: Any,
) -> TrainingReport:
    """Fail unless a run saved on ``world_size`` ranks resumes on ``load_world_size`` ranks.

    Call it from an unmarked test: it starts the ranks. Loading must restore every parameter, buffer
    and optimizer state exactly. The run that saved and went on, and the one that resumed, must both
    train like one process that was never interrupted.

    :param steps: in all.
    :param save_after: how many come before the checkpoint. By default half.
    :param save: ``save(model, optimizer, path)``. By default ``torch.distributed.checkpoint``.
    :param load: ``load(model, optimizer, path)``, likewise.
    :param folder: where the temporary checkpoint goes.
    :param options: those of ``check_training``, and those of ``run``, such as ``device``.
    """
    if runtime.current() is not None:
        raise HarnessError("check_checkpoint starts its own ranks. Remove the ranks marker.")
    check_steps(steps)
    save_after = max(1, steps // 2) if save_after is None else save_after
    if save_after not in range(steps):
        raise ValueError(f"save_after must be from 0 to {steps - 1}, to leave a step to resume.")
    if (save is None) != (load is None):
        raise TypeError("save and load must agree on a format, so pass both or neither.")
    own = {name: options.pop(name) for name in OPTION_NAMES if name in options}
    parse_options(load_world_size, options)
    seed = seeds.derive(os.environ.get("PYTEST_CURRENT_TEST", ""))
    job = Job(build, parallelize, moved(batch), seed, **own)
    if folder is None:
        scratch.require_temporary_folder()
    elif not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise ValueError(f"folder must exist and be writable, and {folder} is not. Make it first.")
    with tempfile.TemporaryDirectory(prefix="harness-checkpoint-", dir=folder) as temporary:
        plan = _Plan(job, steps, save_after, Path(temporary), save or _save, load or _load)
        history, saving = spawn.run(plan.train_and_save, world_size=world_size, **options)[0]
        resumed = spawn.run(plan.resume, history, world_size=load_world_size, **options)[0]
    return warn_of_unchecked(resumed, also=saving.unchecked_gradients)


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The two halves of the check. The test's process sends it to the ranks of each world."""

    job: Job
    steps: int
    save_after: int
    path: Path
    save: Transfer
    load: Transfer

    def train_and_save(self, world: World) -> tuple[History, TrainingReport]:
        run = ShardedRun(world, self.job)
        records = [run.record_state()]
        for index in range(1, self.steps + 1):
            if index == self.save_after + 1:
                self.save(run.model, run.optimizer, self.path)
            records.append(run.train(index))
        history = run.collect(records)
        subject = "the run that saved a checkpoint and went on"
        if not self.save_after:
            subject += " (torch's get_state_dict steps an optimizer that has no state yet)"
        return history[: self.save_after + 1], compare_run(run, history, subject)

    def resume(self, world: World, history: History) -> TrainingReport:
        run = ShardedRun(world, self.job, to_load_into=True)
        self.load(run.model, run.optimizer, self.path)
        loaded = world.gather(run.record_state("after loading"), dst=0)
        agreement.run_on_rank_zero(
            world, lambda: restoring.compare(history[-1], loaded, self.save_after)
        )
        records = [*map(run.train, range(self.save_after + 1, self.steps + 1))]
        resumed = [*history, *run.collect(records)]
        return compare_run(run, resumed, f"the run resumed after step {self.save_after}")


def _state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    if hasattr(optimizer, "consolidate_state_dict"):
        raise TypeError("torch.distributed.checkpoint cannot save ZeRO. Pass save= and load=.")
    weights, moments = state_dicts.get_state_dict(model, optimizer, options=_OPTIONS)
    return {"model": weights, "optimizer": moments}


def _save(model: nn.Module, optimizer: Optimizer, path: Path) -> None:
    dcp.save(_state(model, optimizer), checkpoint_id=path)


def _load(model: nn.Module, optimizer: Optimizer, path: Path) -> None:
    state = _state(model, optimizer)
    # An unused parameter has no optimizer state to load. Anything else missing shows afterwards.
    dcp.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    state_dicts.set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=_OPTIONS,
    )
