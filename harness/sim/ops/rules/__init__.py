"""Where CUDA's kernel for an op accepts, refuses or fails otherwise than the CPU's.

A rule takes an op's name, its computation on the host and its arguments. Other ops pay nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

from harness.sim.ops import host_arguments
from harness.sim.ops.rules import asserts, determinism, dtypes, float8, norms

_TABLES = (
    asserts.RULES,
    norms.RULES,
    dtypes.SUPPLYING,
    dtypes.REFUSING,
    determinism.RULES,
    float8.RULES,
)


def around(name: str, compute: Callable[..., Any]) -> Callable[..., Any]:
    """Apply CUDA's rules to ``compute``, which runs the op ``name`` on CPU tensors."""
    op = host_arguments.family(name)
    for rules in _TABLES if name.startswith("aten::") else ():  # the last is asked first
        if op in rules:
            compute = functools.partial(rules[op], op, compute)
    return compute
