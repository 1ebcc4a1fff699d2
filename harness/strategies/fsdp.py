"""Strategies for the configuration of FSDP1."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from hypothesis import strategies as st
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import wrap

from harness._util.text import ShownAsCode
from harness.rank.world import World
from harness.strategies.arguments import as_choices, device_type

_HYBRID = ("HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
_SIZE_THRESHOLD = 20
_WRAP_POLICIES = ("root", "layers", "blocks", "size", "custom")
_PRECISIONS = (
    {"param_dtype": torch.bfloat16},
    {"reduce_dtype": torch.bfloat16},
    {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32},
    dict.fromkeys(("param_dtype", "reduce_dtype", "buffer_dtype"), torch.bfloat16),
    dict.fromkeys(("param_dtype", "reduce_dtype", "buffer_dtype"), torch.float16),
)


@dataclasses.dataclass(frozen=True, repr=False)
class FsdpConfig(ShownAsCode):
    """One way to wrap a model in FSDP1. Its repr is the code that makes it."""

    sharding_strategy: str = "FULL_SHARD"
    """The name of a ``ShardingStrategy``."""
    backward_prefetch: str | None = "BACKWARD_PRE"
    """The name of a ``BackwardPrefetch``, or None."""
    forward_prefetch: bool = False
    """As in FSDP."""
    mixed_precision: dict[str, torch.dtype] | None = None
    """The arguments of ``MixedPrecision``."""
    cpu_offload: bool = False
    """Whether ``CPUOffload`` offloads the parameters."""
    use_orig_params: bool = False
    """As in FSDP."""
    wrap_policy: str = "root"
    """What is wrapped besides the root: nothing, each of its ``layers`` that has no children, each
    of its ``blocks``, by ``size``, or ``custom``, which wraps every other layer."""

    def arguments(self, model: nn.Module, world: World) -> dict[str, Any]:
        """The keyword arguments of ``FullyShardedDataParallel``. All ranks must call it."""
        if self.cpu_offload and world.device.type == "cpu":
            raise ValueError(
                "FSDP1's CPUOffload needs an accelerator. Run on device='simcuda', or draw with "
                "fsdp_configs(device=world.device)."
            )
        mesh = None
        if self.sharding_strategy in _HYBRID:
            # Over shard groups of one rank, FSDP never reduces the gradients. See docs/faults.md.
            replicas = next((n for n in range(2, world.size // 2 + 1) if world.size % n == 0), 1)
            mesh = world.mesh(replicas, -1)
        return {
            "device_id": world.device,
            "process_group": mesh and (mesh.get_group(1), mesh.get_group(0)),
            "sharding_strategy": fsdp.ShardingStrategy[self.sharding_strategy],
            "backward_prefetch": self.backward_prefetch
            and fsdp.BackwardPrefetch[self.backward_prefetch],
            "forward_prefetch": self.forward_prefetch,
            "mixed_precision": self.mixed_precision and fsdp.MixedPrecision(**self.mixed_precision),  # type: ignore[arg-type]
            "cpu_offload": fsdp.CPUOffload(self.cpu_offload),
            "use_orig_params": self.use_orig_params,
            "auto_wrap_policy": self._policy(model),
        }

    def wrap(self, model: nn.Module, world: World) -> fsdp.FullyShardedDataParallel:
        """The wrapped model. Pass this method to ``check_training`` as ``parallelize``."""
        return fsdp.FullyShardedDataParallel(model, **self.arguments(model, world))

    def _policy(self, model: nn.Module) -> object:
        if self.wrap_policy not in _WRAP_POLICIES:
            raise ValueError(
                f"unknown wrap_policy {self.wrap_policy!r}: choose from {_WRAP_POLICIES}."
            )
        units = _possible_units(model)
        layers = [module for module in units if not any(module.children())]
        if self.wrap_policy == "layers":
            kinds = tuple({type(module) for module in layers})
            is_exact = [m for m in list(model.modules())[1:] if isinstance(m, kinds)] == layers
            return (
                wrap.ModuleWrapPolicy(kinds) if is_exact else wrap.CustomPolicy(layers.__contains__)
            )
        if self.wrap_policy == "size":
            by_size = functools.partial(
                wrap.size_based_auto_wrap_policy, min_num_params=_SIZE_THRESHOLD
            )
            return lambda module, recurse, nonwrapped_numel: (
                (recurse or module in units) and by_size(module, recurse, nonwrapped_numel)
            )
        if self.wrap_policy == "root":
            return None
        chosen = (
            layers[::2] if self.wrap_policy == "custom" else [m for m in units if any(m.children())]
        )
        return wrap.CustomPolicy(chosen.__contains__)


def _possible_units(model: nn.Module) -> list[nn.Module]:
    """FSDP gathers a unit's weights in its forward, so they must be used there and nowhere else."""
    uses = [parameter for _, parameter in model.named_parameters(remove_duplicate=False)]
    bypassed = [m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)]

    def count(module: nn.Module) -> int:
        own = set(module.parameters())
        return sum(parameter in own for parameter in uses)

    return [
        module
        for module in list(model.modules())[1:]
        if type(module).forward is not nn.Module.forward
        and module not in bypassed
        and 0 < count(module) == len(list(module.named_parameters(remove_duplicate=False)))
    ]


def fsdp_configs(
    *,
    device: torch.device | str | None = None,
    mixed_precision: bool = True,
    use_orig_params: bool | None = None,
    wrap_policies: Sequence[str] = _WRAP_POLICIES,
) -> st.SearchStrategy[FsdpConfig]:
    """Every ``ShardingStrategy``, ``BackwardPrefetch``, ``MixedPrecision``, ``CPUOffload``,
    ``use_orig_params`` and kind of wrap policy. A CPU ``device`` leaves out offloading.

    FSDP itself needs ``use_orig_params=True`` for a model with frozen parameters, and
    ``wrap_policies=["root"]`` for one that reads a layer's weight without calling the layer.
    """
    can_offload = device is None or device_type(device) != "cpu"
    precisions = [None] * 3 + list(_PRECISIONS) if mixed_precision else [None]
    known = ", ".join(_WRAP_POLICIES)
    policies = as_choices("wrap_policies", wrap_policies, _WRAP_POLICIES.__contains__, known)
    return st.builds(
        FsdpConfig,
        sharding_strategy=st.sampled_from([each.name for each in fsdp.ShardingStrategy]),
        backward_prefetch=st.sampled_from([*(each.name for each in fsdp.BackwardPrefetch), None]),
        forward_prefetch=st.booleans(),
        mixed_precision=st.sampled_from(precisions),
        cpu_offload=st.booleans() if can_offload else st.just(False),
        use_orig_params=st.booleans() if use_orig_params is None else st.just(use_orig_params),
        wrap_policy=st.sampled_from(policies),
    )


def state_dict_settings() -> st.SearchStrategy[fsdp.StateDictSettings]:
    """FSDP1's full, sharded and local state dicts, with ``offload_to_cpu`` and ``rank0_only``."""

    def settings(kind: str, *flags: str) -> st.SearchStrategy[fsdp.StateDictSettings]:
        configs = (getattr(fsdp, f"{kind}{part}StateDictConfig") for part in ("", "Optim"))
        return st.builds(
            fsdp.StateDictSettings,
            st.just(fsdp.StateDictType[f"{kind.upper()}_STATE_DICT"]),
            *(st.builds(config, **dict.fromkeys(flags, st.booleans())) for config in configs),
        )

    return (
        settings("Full", "offload_to_cpu", "rank0_only")
        | settings("Sharded", "offload_to_cpu")
        | settings("Local", "offload_to_cpu")
    )
