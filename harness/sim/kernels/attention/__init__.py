"""CUDA's attention on the simulator.

``choice`` picks a backend as CUDA does. ``flash``, ``efficient`` and ``cudnn`` give each backend's
ops their layouts and rules, and leave the arithmetic to ``compute``.
"""

import functools
from typing import Any

from harness.sim.kernels.attention import choice, cudnn, efficient, flash, flex
from harness.sim.kernels.attention.arguments import Arguments
from harness.sim.ops import registration


def _by_name(name: str, compute: Any, /, *args: Any, **kwargs: Any) -> Any:
    return compute(Arguments(name, args, kwargs))


def install() -> None:
    ops = {"_flash_attention_forward_no_dropout_inplace": flash.forward}
    for name, backend in (("flash", flash), ("efficient", efficient), ("cudnn", cudnn)):
        sdpa, plain = f"_scaled_dot_product_{name}_attention", f"_{name}_attention"
        ops |= dict.fromkeys((sdpa, f"{plain}_forward"), backend.forward)
        ops |= dict.fromkeys((f"{sdpa}_backward", f"{plain}_backward"), backend.backward)
    registration.supply({op: functools.partial(_by_name, op, each) for op, each in ops.items()})
    choice.install()
    flex.install()
