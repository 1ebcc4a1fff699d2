"""``check_training``: does a sharded model train like the unsharded one?"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.checks import agreement
from harness.checks.training.batches import take
from harness.checks.training.checking import Check
from harness.checks.training.job import Job, MakeOptimizer, Parallelize, Step
from harness.checks.training.recording import ShardedRun
from harness.checks.training.report import TrainingReport, warn_of_unchecked
from harness.rank.world import World
from harness.stand_ins import refuse_mode

__tracebackhide__ = True


def check_training(
    world: World,
    build: Callable[[], nn.Module],
    parallelize: Parallelize,
    batch: object = None,
    *,
    batches: Iterable[object] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    optimizer: MakeOptimizer | None = None,
    scheduler: Callable[[Any], Any] | None = None,
    scaler: Callable[[], Any] | None = None,
    steps: int | None = None,
    step: Step | None = None,
    split_batch: bool | Callable[[Any, World], Any] = True,
    full_state: Callable[[Any], Mapping[str, Tensor]] | None = None,
    reference_step: Step | None = None,
    reference_optimizer: MakeOptimizer | None = None,
    precision: torch.dtype | None = None,
    offloaded: bool = False,
) -> TrainingReport:
    """Fail unless ``parallelize(build(), world)`` trains like ``build()`` in one process.

    All ranks must call it. It compares outputs, loss, gradients, parameters, buffers, optimizer
    state and hyperparameters at each step, checks their devices, and raises ``TrainingMismatch`` at
    the first that differs.

    :param parallelize: places and shards the model, and returns it, or an ``Engine``.
    :param batch: the one for every step. A tuple goes into the model as arguments, a mapping as
        keywords, and anything else as it is. Rank 0's is used.
    :param batches: one for each step, such as a list or a ``DataLoader``, in place of ``batch``.
    :param loss: of the output. By default the mean square.
    :param optimizer: ``optimizer(params)`` makes one, or a list of them. ``params.named()`` gives
        the parameters with their unsharded names. By default SGD.
    :param scheduler: ``scheduler(optimizer)`` makes one, or a list of them. It is stepped after
        each step in which an optimizer stepped, unless ``step`` takes it.
    :param scaler: ``scaler()`` makes a ``GradScaler``.
    :param steps: by default 3, or the number of ``batches``.
    :param step: ``step(model, optimizer, batch)`` replaces the default one, and returns the loss,
        ``(loss, output)`` or None. It may also have parameters named ``scheduler`` and ``scaler``.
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
    refuse_mode("check_training")
    agreement.check_world("check_training", world)
    taken, count = agreement.run_on_rank_zero(world, lambda: take(batch, batches, steps, 3))
    job = Job(
        build,
        parallelize,
        taken,
        world.seed,
        loss=loss,
        optimizer=optimizer,
        scheduler=scheduler,
        scaler=scaler,
        step=step,
        split_batch=split_batch,
        full_state=full_state,
        reference_step=reference_step,
        reference_optimizer=reference_optimizer,
        precision=precision,
        offloaded=offloaded,
    )
    check = Check(ShardedRun(world, job), "sharded training")
    check.begin()
    check.train(1, count)
    return warn_of_unchecked(check.finish())
