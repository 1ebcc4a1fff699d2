"""``check_checkpoint``: does a run that was saved resume, also on another number of ranks?"""

import copy
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as state_dicts

from harness import seeds, spawn
from harness._util import scratch
from harness.checks.training import restoring
from harness.checks.training.baseline import Baseline
from harness.checks.training.batches import take
from harness.checks.training.checking import Check
from harness.checks.training.comparison import Records
from harness.checks.training.job import OPTION_NAMES, Job, Parallelize
from harness.checks.training.optimizers import each_of
from harness.checks.training.recording import ShardedRun
from harness.checks.training.report import Tally, TrainingReport, warn_of_unchecked
from harness.checks.training.signatures import asked_for, check_takes
from harness.errors import HarnessError
from harness.options import parse_options
from harness.rank import runtime
from harness.rank.world import World
from harness.stand_ins import refuse_mode

__tracebackhide__ = True

SaveOrLoad = Callable[..., object]

# By parameter name, since the groups of pipeline stages would otherwise share their keys.
_OPTIONS = state_dicts.StateDictOptions(flatten_optimizer_state_dict=True)


def check_checkpoint(
    build: Callable[[], nn.Module],
    parallelize: Parallelize,
    batch: object = None,
    *,
    world_size: int,
    load_world_size: int,
    batches: Iterable[object] | None = None,
    steps: int | None = None,
    save_after: int | None = None,
    save: SaveOrLoad | None = None,
    load: SaveOrLoad | None = None,
    folder: str | os.PathLike[str] | None = None,
    **options: Any,
) -> TrainingReport:
    """Fail unless a run saved on ``world_size`` ranks resumes on ``load_world_size`` ranks.

    Call it from an unmarked test: it starts the ranks. Loading must restore every parameter,
    buffer, optimizer state and scheduler exactly. The run that saved and went on, and the one that
    resumed, must both train like one process that was never interrupted.

    :param steps: in all. By default 4, or the number of ``batches``.
    :param save_after: how many come before the checkpoint. By default half.
    :param save: ``save(model, optimizer, path)``. By default ``torch.distributed.checkpoint``.
        With a parameter named ``scheduler`` or ``scaler`` it also saves that. Otherwise the check
        does. An ``Engine`` brings its own ``save`` and ``load``.
    :param load: ``load(model, optimizer, path)``, likewise.
    :param folder: where the temporary checkpoint goes.
    :param options: those of ``check_training``, and those of ``run``, such as ``device``.
    """
    refuse_mode("check_checkpoint")
    if runtime.current() is not None:
        raise HarnessError("check_checkpoint starts its own ranks. Remove the ranks marker.")
    seed = seeds.derive(os.environ.get("PYTEST_CURRENT_TEST", ""))
    taken, steps = take(batch, batches, steps, 4)
    save_after = max(1, steps // 2) if save_after is None else save_after
    if save_after not in range(steps):
        raise ValueError(f"save_after must be from 0 to {steps - 1}, to leave a step to resume.")
    if (save is None) != (load is None):
        raise TypeError("save and load must agree on a format, so pass both or neither.")
    own = {name: options.pop(name) for name in OPTION_NAMES if name in options}
    parse_options(load_world_size, options)
    job = Job(build, parallelize, taken, seed, **own)
    if save and load:
        for name, function in {"save": save, "load": load}.items():
            check_takes(name, function, ["model", "optimizer", "path"], job.extras)
    if folder is None:
        scratch.require_temporary_folder()
    elif not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise ValueError(f"folder must exist and be writable, and {folder} is not. Make it first.")
    with tempfile.TemporaryDirectory(prefix="harness-checkpoint-", dir=folder) as temporary:
        plan = _Plan(job, steps, save_after, Path(temporary), save or _save, load or _load)
        plan.path.mkdir()
        notes, saving = spawn.run(plan.train_and_save, world_size=world_size, **options)[0]
        resumed = spawn.run(plan.resume, notes, world_size=load_world_size, **options)[0]
    return warn_of_unchecked(resumed, also=saving.unchecked_gradients)


class _Notes(NamedTuple):
    """What the ranks that resume need of those that saved, beside the files."""

    tally: Tally
    extras: dict[str, list[Any]]  # the schedulers' and the scaler's state, where save leaves it out


@dataclasses.dataclass(frozen=True)
class _Plan:
    """The two halves of the check. The test's process sends it to the ranks of each world."""

    job: Job
    steps: int
    save_after: int
    folder: Path
    save: SaveOrLoad
    load: SaveOrLoad

    @property
    def path(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def _expected(self) -> Path:
        """Where rank 0 keeps the whole state, to compare with the one that is loaded."""
        return self.folder / "expected.pt"

    def train_and_save(self, world: World) -> tuple[_Notes, TrainingReport]:
        subject = "the run that saved a checkpoint and went on"
        if not self.save_after:
            subject += " (torch's get_state_dict steps an optimizer that has no state yet)"
        check = Check(run := ShardedRun(world, self.job), subject)
        check.begin()
        check.train(1, self.save_after)
        check.compare_pending()

        def keep(records: Sequence[Records]) -> Tally:
            torch.save(restoring.assemble(records[0], check.transfer), self._expected)
            return copy.deepcopy(check.comparison.tally)

        state = run.record_state(self.save_after, "before saving")
        tally = check.transfer.on_rank_zero([state], keep)
        del state
        extras = run.optimization.extras_state(but=asked_for(self.save, self.job.extras))
        notes = _Notes(tally, copy.deepcopy(extras))
        self._call(run, "save", self.save)
        check.train(self.save_after + 1, self.steps)
        return notes, check.finish()

    def resume(self, world: World, notes: _Notes) -> TrainingReport:
        def restart(baseline: Baseline | None = None) -> tuple[ShardedRun, int]:
            run = ShardedRun(world, self.job, to_load_into=True, baseline=baseline)
            self._call(run, "load", self.load)
            run.optimization.load_extras(copy.deepcopy(notes.extras))
            return run, self.save_after

        def compare(records: Sequence[Records]) -> None:
            saved = torch.load(self._expected, mmap=True, weights_only=False)
            restoring.compare(saved, records[0], check.transfer)
            check.comparison.resume(saved.step, saved.state, notes.tally, records[0][0].dtypes)

        check = Check(restart()[0], f"the run resumed after step {self.save_after}")
        check.restart = functools.partial(restart, check.run.baseline)
        check.transfer.on_rank_zero(
            [check.run.record_state(self.save_after, "after loading")], compare
        )
        check.train(self.save_after + 1, self.steps)
        return check.finish()

    def _call(self, run: ShardedRun, name: str, function: SaveOrLoad) -> None:
        if run.engine is None:
            extras = run.optimization.extras_for(function)
            function(run.model, run.optimization.optimizer, self.path, **extras)
        elif function in (_save, _load) and (own := getattr(run.engine, name)):
            own(self.path)
        else:
            raise TypeError(
                "an engine owns its optimizer, so pass save= and load= to the Engine, as functions "
                "of a path, and not to check_checkpoint."
            )


def _state(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    if any(hasattr(each, "consolidate_state_dict") for each in each_of(optimizer)):
        raise TypeError("torch.distributed.checkpoint cannot save ZeRO. Pass save= and load=.")
    weights, moments = state_dicts.get_state_dict(model, each_of(optimizer), options=_OPTIONS)
    return {"model": weights, "optimizer": moments}


def _save(model: nn.Module, optimizer: Any, path: Path) -> None:
    dcp.save(_state(model, optimizer), checkpoint_id=path)


def _load(model: nn.Module, optimizer: Any, path: Path) -> None:
    state = _state(model, optimizer)
    # An unused parameter has no optimizer state to load. Anything else missing shows afterwards.
    dcp.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    state_dicts.set_state_dict(
        model,
        each_of(optimizer),
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=_OPTIONS,
    )
