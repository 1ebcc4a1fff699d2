"""``check_state_dict``: a round trip through FSDP1's own state dicts."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from harness._compat.wrappers import declares_offload, uses_orig_params
from harness.checks import agreement
from harness.checks.pieces import pieces_of
from harness.checks.reachable import tensors_in
from harness.checks.training import restoring
from harness.checks.training.batches import take
from harness.checks.training.checking import Check
from harness.checks.training.job import OPTION_NAMES, Job
from harness.checks.training.recording import ShardedRun
from harness.checks.training.report import TrainingReport, warn_of_unchecked
from harness.errors import TrainingMismatch, add_note
from harness.rank.world import World
from harness.stand_ins import refuse_mode

__tracebackhide__ = True

StateDict = dict[str, Any]
Settings = fsdp.StateDictSettings
Config = fsdp.StateDictConfig | fsdp.OptimStateDictConfig

# torch's advice against the very things that the user has asked to have checked.
_ADVICE = "FSDP.state_dict_type|Please use DTensor|offload_to_cpu=True and|`_get_pg_default_device`"
_CPU_FAULT = (
    "On the CPU with use_orig_params, torch's FSDP.optim_state_dict itself mixes up the moments. "
    "Try device='simcuda'."
)


def check_state_dict(
    world: World,
    build: Callable[[], nn.Module],
    parallelize: Callable[[Any, World], nn.Module],
    batch: object,
    settings: fsdp.StateDictSettings,
    **options: Any,
) -> TrainingReport:
    """Fail unless an FSDP1 model and its optimizer survive a round trip under ``settings``.

    All ranks must call it. It trains a step, takes both state dicts, loads them into a new model,
    and trains that a step. The tensors must be where ``offload_to_cpu`` and ``rank0_only``
    promise, and the model's own settings must come back. The options are ``check_training``'s,
    less ``steps`` and ``batches``.
    """
    refuse_mode("check_state_dict")
    agreement.check_world("check_state_dict", world)
    if not isinstance(settings, fsdp.StateDictSettings):
        raise TypeError(f"settings must be FSDP's StateDictSettings, not {settings!r}.")
    if unknown := sorted(options.keys() - OPTION_NAMES):
        raise TypeError(
            f"unknown option {unknown[0]!r}: the options are {', '.join(OPTION_NAMES)}."
        )
    batches, _ = agreement.run_on_rank_zero(world, lambda: take(batch, None, None, 2))
    job = Job(build, parallelize, batches, world.seed, **options)
    source = ShardedRun(world, job)
    if source.engine or not FSDP.fsdp_modules(source.model):
        raise TypeError("check_state_dict needs FSDP1. For other sharding, use check_checkpoint.")
    if len(source.optimization.optimizers) > 1:
        raise TypeError("check_state_dict takes one optimizer. For several, use check_checkpoint.")
    check = Check(source, "the run that loaded the state dicts")
    check.begin()
    check.train(1, 1)
    before = source.record_state(1, "in step 1")
    target = ShardedRun(world, job, to_load_into=True, baseline=source.baseline)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _ADVICE)
        weights, moments = _save(source, settings)
        _load(target, settings, weights, moments)
    target.optimization.load_extras(source.optimization.extras_state())
    transfer = check.transfer
    try:
        transfer.on_rank_zero(
            [before, target.record_state(1, "after loading")],
            lambda both: restoring.compare(
                restoring.assemble(both[0], transfer), both[1], transfer
            ),
        )
    except TrainingMismatch as error:
        if world.device.type == "cpu" and uses_orig_params(FSDP.fsdp_modules(source.model)[0]):
            add_note(error, _CPU_FAULT)
        raise
    check.run = target
    check.train(2, 2)
    return warn_of_unchecked(check.finish())


def _under(model: nn.Module, settings: Settings) -> contextlib.AbstractContextManager[None]:
    return FSDP.state_dict_type(
        model,
        settings.state_dict_type,
        settings.state_dict_config,
        settings.optim_state_dict_config,
    )


def _save(run: ShardedRun, settings: Settings) -> tuple[StateDict, StateDict]:
    world, model, optimizer = run.world, run.model, run.optimization.optimizer
    before = copy.deepcopy(FSDP.get_state_dict_type(model))
    is_local = settings.state_dict_type is fsdp.StateDictType.LOCAL_STATE_DICT
    with _under(model, settings):
        weights = model.state_dict()
        # torch has no local form of the optimizer's state: it is the optimizer's own.
        moments = optimizer.state_dict() if is_local else FSDP.optim_state_dict(model, optimizer)
    problems = [*_broken_promises(run, "state dict", weights, settings.state_dict_config)]
    if not is_local:
        config = settings.optim_state_dict_config
        problems += _broken_promises(run, "optimizer state dict", moments, config)
    if (after := FSDP.get_state_dict_type(model)) != before:
        problems.append(f"the model's settings were {before}, and are now {after}")
    agreement.fail_together(world, f"FSDP did not keep to {settings}", problems[:3])
    return weights, moments


def _broken_promises(run: ShardedRun, label: str, state: object, config: Config) -> Iterator[str]:
    found = list(tensors_in(state))
    if getattr(config, "rank0_only", False) and run.world.rank:
        if found:
            yield f"the {label} holds {found[0].path}, though rank0_only is set"
        return
    homes = {str(run.world.device), *(["cpu"] if declares_offload(run.model) else [])}
    allowed = {"cpu"} if config.offload_to_cpu else homes
    for each in found:
        for piece in pieces_of(each.tensor):
            is_counter = not piece.shape and piece.device == "cpu"
            if piece.device not in allowed and not is_counter:
                yield (
                    f"the {label} has {each.path} on {piece.device}, with "
                    f"offload_to_cpu={config.offload_to_cpu}"
                )


def _load(run: ShardedRun, settings: Settings, weights: StateDict, moments: StateDict) -> None:
    optimizer = run.optimization.optimizer
    if getattr(settings.state_dict_config, "rank0_only", False):
        weights = agreement.from_rank_zero(run.world, weights)
    with _under(run.model, settings):
        run.model.load_state_dict(weights)
        if settings.state_dict_type is not fsdp.StateDictType.LOCAL_STATE_DICT:
            moments = FSDP.optim_state_dict_to_load(run.model, optimizer, moments)
        optimizer.load_state_dict(moments)
