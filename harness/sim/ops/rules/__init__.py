"""Where CUDA's kernel for an op accepts, refuses or fails otherwise than the CPU's.

Each module wraps the host computation of the ops that it has a rule for, so others cost nothing.
"""

from collections.abc import Callable
from typing import Any

from harness.sim.ops import host_arguments
from harness.sim.ops.rules import asserts, determinism, dtypes, norms

__all__ = ["around"]


def around(name: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    """Apply CUDA's rules to ``compute``, which runs the op ``name`` on CPU tensors."""
    if name.startswith("aten::"):
        for rule in (asserts, norms, dtypes, determinism):  # the last is asked first
            compute = rule.around(host_arguments.family(name), compute)
    return compute
