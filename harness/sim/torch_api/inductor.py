"""The real Inductor on the simulated GPUs, so that buffers are allocated and freed as it plans.

Nothing is timed, since the CPU's times say nothing of a GPU's. Wherever Inductor would measure, it
gets its first choice, which is the same on every rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim.memory import storages

_DEFAULTS = {
    "compile_threads": 1,  # every rank would start a pool of processes
    "use_static_cuda_launcher": False,  # which is C++, and goes past Triton's driver
    "autotune_local_cache": False,  # a real GPU must never find our choices there
    "dynamic_scale_rblock": False,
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


def _set_defaults(config: Any) -> None:
    """Change the defaults, since a setting holds only in one thread, and for one test."""
    for name, value in _DEFAULTS.items():
        config._config[name].default = value


def _stop_tuning(heuristics: Any) -> None:
    tuner = heuristics.CachingAutotuner
    wrap(tuner, "_precompile_worker")(_first_config)
    wrap(tuner, "bench")(lambda *args, **kwargs: 1.0)
    wrap(tuner, "coordinate_descent_tuning")(lambda _, self, first, /, *args, **kwargs: first)


def install() -> None:
    """Adapt each part when it is imported, also for a backend that calls Inductor by itself."""
    vars(torch._C._dynamo.guards)["_empty_strided_cuda"] = _allocate
    once_imported("torch._inductor.config", _set_defaults)
    once_imported("torch._inductor.runtime.triton_heuristics", _stop_tuning)
    once_imported(
        "torch._inductor.select_algorithm",
        lambda module: wrap(module.AlgorithmSelectorCache, "__call__")(_first_kernel),
    )
    once_imported(  # or it would time each product with padding and without
        "torch._inductor.fx_passes.pad_mm",
        lambda module: wrap(module, "is_mm_compute_bound")(lambda *args: False),
    )
