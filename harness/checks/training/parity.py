"""``check_training``."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.checks import agreement
from harness.checks.training.comparison import TrainingReport
from harness.checks.training.job import Job, MakeOptimizer, Step, check_steps, moved
from harness.checks.training.recording import ShardedRun
from harness.checks.training.reporting import compare_run, warn_of_unchecked
from harness.rank.world import World

__tracebackhide__ = True


def check_training(
    world: World,
    build: Callable[[], nn.Module],
    parallelize: Callable[[Any, World], nn.Module],
    batch: object,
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
    check_steps(steps)
    job = Job(
        build,
        parallelize,
        agreement.from_rank_zero(world, moved(batch)),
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
    run = ShardedRun(world, job)
    history = run.collect([run.record_state(), *map(run.train, range(1, steps + 1))])
    return warn_of_unchecked(compare_run(run, history, "sharded training"))
