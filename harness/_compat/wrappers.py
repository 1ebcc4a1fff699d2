"""Looking inside torch's wrappers of a model or an optimizer: FSDP, ZeRO and their kin."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.optim import Optimizer

_WRAPPED: dict[type, str] = {
    nn.parallel.DistributedDataParallel: "module",
    FSDP: "_fsdp_wrapped_module",
    ActivationWrapper: "_checkpoint_wrapped_module",
    torch._dynamo.OptimizedModule: "_orig_mod",
}


def wrapped_child(module: nn.Module) -> str | None:
    """The name under which a wrapper holds the user's module. None for any other module."""
    return next((name for kind, name in _WRAPPED.items() if isinstance(module, kind)), None)


class FlatShard(NamedTuple):
    """This rank's shard of one parameter that FSDP1 has flattened. It may be empty."""

    module: nn.Module
    name: str  # in that module
    shape: torch.Size  # of the whole parameter
    start: int  # of the shard, in the flattened parameter
    owner: Tensor  # what the optimizer is given: the flat parameter, or the original one
    span: slice | None  # of the shard in the owner, or None if this rank has none


def flat_shards(model: nn.Module) -> Iterator[FlatShard]:
    for unit in FSDP.fsdp_modules(model):
        if (handle := unit._handle) is None:
            continue
        flat: Any = handle.flat_param
        originals = flat._params or [None] * len(flat._shapes)
        for where, shape, shard, original in zip(
            flat._param_infos, flat._shapes, flat._shard_param_infos, originals, strict=True
        ):
            owner, first = (flat, shard.offset_in_shard) if original is None else (original, 0)
            span = slice(first, first + shard.numel_in_shard) if shard.in_shard else None
            start = shard.intra_param_start_idx or 0
            yield FlatShard(where.module, where.param_name, shape, start, owner, span)


def is_flat(parameter: Tensor) -> bool:
    return isinstance(parameter, FlatParameter)


def uses_orig_params(unit: FSDP) -> bool:
    return unit._use_orig_params


def declared_dtypes(model: nn.Module) -> set[torch.dtype]:
    """Those that FSDP's mixed precision was asked to compute or reduce in."""
    policies = [unit.mixed_precision for unit in FSDP.fsdp_modules(model)]
    policies += [state._mp_policy for state in _fsdp2_states(model)]
    names = ("param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype")
    return {dtype for each in policies for name in names if (dtype := getattr(each, name, None))}


def declares_offload(model: nn.Module) -> bool:
    groups = (state._fsdp_param_group for state in _fsdp2_states(model))
    return any(unit.cpu_offload.offload_params for unit in FSDP.fsdp_modules(model)) or any(
        group and isinstance(group.offload_policy, fsdp.CPUOffloadPolicy) for group in groups
    )


def _fsdp2_states(model: nn.Module) -> list[Any]:
    modules: list[Any] = [each for each in model.modules() if isinstance(each, fsdp.FSDPModule)]
    return [module._get_fsdp_state() for module in modules]


def inner_optimizer(optimizer: Optimizer) -> Callable[..., Optimizer] | None:
    """Makes what a ZeroRedundancyOptimizer wraps, from parameters. None for other optimizers."""
    if (make := getattr(optimizer, "_optim_constructor", None)) is None:
        return None
    return functools.partial(make, **vars(optimizer)["_optim_defaults"])
