"""Products in float8, which only newer cards have."""

from collections.abc import Callable
from typing import Any

from harness._util.callers import where
from harness.sim.machine import machine


def _on_new_cards(op: str, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (model := machine.model).multiplies_float8:
        raise RuntimeError(
            f"torch.{op} is only supported on CUDA devices with compute capability >= 9.0 or 8.9, "
            f"and the simulated {model.name} is older. Choose another, as with gpu_model='H100' "
            f"or harness-sim --gpu-model H100. Called at {where()}."
        )
    return compute(*args, **kwargs)


RULES = dict.fromkeys(("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"), _on_new_cards)
