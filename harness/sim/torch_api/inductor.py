"""The real Inductor on the simulated GPUs, so that buffers are allocated and freed as it plans.

Nothing is timed, since the CPU's times say nothing of a GPU's. Wherever Inductor would measure, it
gets its first choice, which is the same on every rank.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._util.patching import wrap
from harness.sim.memory import storages

_SETTINGS = {
    "compile_threads": 1,  # every rank would start a pool of processes
    "use_static_cuda_launcher": False,  # which is C++, and goes past Triton's driver
    "autotune_local_cache": False,  # a real GPU must never find our choices there
    "dynamic_scale_rblock": False,
    "shape_padding": False,  # which it decides by timing
}


def _allocate(size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty_strided(size, stride, dtype=dtype, device="cuda")
    storages.backing_of(tensor.untyped_storage()).label(storages.usual_role[0])
    return tensor


def _first_kernel(
    original: Callable[..., Any], cache: Any, name: str, choices: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Take cuBLAS or cuDNN if it is a choice, and else the first template."""
    chosen = [cache.pick_deterministic_choice(choices)] if len(choices) > 1 else choices
    return original(cache, name, chosen, *args, **kwargs)


def _first_config(original: Callable[..., Any], tuner: Any) -> None:
    """Compile only one of the block sizes that Inductor would try. A user's may not all fit."""
    if tuner.configs and tuner.heuristic_type.name != "USER_AUTOTUNE":
        tuner.configs = tuner.configs[:1]
    original(tuner)


@functools.cache
def prepare() -> None:
    """Import Inductor, which takes seconds, and adapt it."""
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    for name, value in _SETTINGS.items():
        setattr(config, name, value)
    vars(torch._C._dynamo.guards)["_empty_strided_cuda"] = _allocate
    wrap(AlgorithmSelectorCache, "__call__")(_first_kernel)
    wrap(CachingAutotuner, "_precompile_worker")(_first_config)
    wrap(CachingAutotuner, "bench")(lambda *args, **kwargs: 1.0)
    wrap(CachingAutotuner, "coordinate_descent_tuning")(lambda _, tuner, first, /, *a, **k: first)
