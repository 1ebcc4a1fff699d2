"""``check_training``."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.checks import agreement
from harness.checks.training.job import Job, MakeOptimizer, Step, mean_square, moved
from harness.checks.training.recording import ShardedRun, StepRecord
from harness.checks.training.verdict import TrainingReport, Verdict
from harness.rank.world import World

__tracebackhide__ = True

_ALONE = (
    "while check_training trained the unsharded model, which rank 0 does alone. Pass "
    "reference_step= or reference_optimizer= with the single-process version, and keep "
    "communication out of build and loss."
)


def check_training(
    world: World,
    build: Callable[[], nn.Module],
    parallelize: Callable[[Any, World], nn.Module],
    batch: Any,
    *,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: MakeOptimizer | None = None,
    steps: int = 3,
    step: Step | None = None,
    split_batch: bool | Callable[[Any, World], Any] = True,
    full_state: Callable[[Any], Mapping[str, Tensor]] | None = None,
    reference_step: Step | None = None,
    reference_optimizer: MakeOptimizer | None = None,
    precision: torch.dtype | None = None,
    offloaded: bool = False,
) -> TrainingReport:
    """Fail unless ``parallelize(build(), world)`` trains like ``build()`` in one process.

    All ranks must call it. It compares outputs, loss, gradients, parameters, buffers and optimizer
    state at each step, checks their devices, and raises ``TrainingMismatch`` at the first that
    differs.

    :param parallelize: places and shards the model, and returns it.
    :param batch: a tensor, or a tuple or dict of the model's arguments. Rank 0's is used.
    :param loss: of the output. By default the mean square.
    :param optimizer: makes it from the parameters. By default SGD.
    :param step: ``step(model, optimizer, batch)`` replaces the default one, and returns the loss,
        ``(loss, output)`` or None.
    :param split_batch: True splits dim 0 over the ranks, False gives each the whole batch, and
        ``split_batch(batch, world)`` returns a rank's share.
    :param full_state: ``full_state(model)`` gives a hand-sharded model's weights, whole and by
        their unsharded names. It is also used for gradients and optimizer state.
    :param reference_step: the step of the unsharded model, if ``step`` communicates.
    :param reference_optimizer: its optimizer, if ``optimizer`` communicates.
    :param precision: a coarser dtype that the sharded side computes or communicates in. FSDP's
        mixed precision needs no such notice.
    :param offloaded: admits state on the CPU. FSDP's offloading needs no such notice.
    """
    agreement.check_world("check_training", world)
    check_count("steps", steps, 1)
    job = Job(
        build,
        parallelize,
        agreement.from_first(world, moved(batch, torch.device("cpu"))),
        world.seed,
        loss,
        optimizer,
        step,
        split_batch,
        full_state,
        reference_step,
        reference_optimizer,
        precision,
        offloaded,
    )

    def train(job: Job, steps: int, subject: str) -> TrainingReport:
        run = ShardedRun(world, job)
        records = [run.record_state("before training"), *map(run.train, range(1, steps + 1))]
        return judge(world, job, run, by_step(world, records), subject)

    report = train(job, steps, "sharded training")
    if report.drowned and not (loss or step or reference_step):
        tilted = dataclasses.replace(job, loss=functools.partial(mean_square, tilted=True))
        second = train(tilted, 1, "sharded training, with a loss that moves more weights,")
        drowned = tuple(name for name in report.drowned if name in second.drowned)
        report = dataclasses.replace(report, drowned=drowned)
    # Some biases have no gradient whatever the loss, such as that of attention's keys.
    if not all(name.endswith("bias") for name in report.drowned):
        warnings.warn(
            f"the gradients of {', '.join(report.drowned)} are no larger than their rounding "
            f"noise in {report.precision}, so errors in them would pass. Use a loss that depends "
            "on them more, or check in float32 too.",
            RuntimeWarning,
            stacklevel=2,
        )
    return report


def by_step(world: World, records: list[StepRecord]) -> list[Sequence[StepRecord]]:
    """All ranks' records, on rank 0."""
    return list(zip(*world.gather(records, dst=0), strict=True))


def judge(
    world: World, job: Job, run: ShardedRun, steps: Sequence[Sequence[StepRecord]], subject: str
) -> TrainingReport:
    job = dataclasses.replace(
        job, reference_optimizer=job.reference_optimizer or run.plain_optimizer
    )

    def decide() -> TrainingReport:
        with world._runtime.interceptor.refusing(_ALONE):
            return Verdict(job, world.device, steps, subject).reach()

    return agreement.decided_by_first(world, decide)


def check_count(name: str, count: object, lowest: int) -> None:
    if type(count) is not int or count < lowest:
        raise ValueError(f"{name} must be a count from {lowest} up, not {count!r}.")
