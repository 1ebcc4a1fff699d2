"""The settings of torch that have no public getter."""

import contextvars
import sys
from collections.abc import Iterator
from typing import Any

import torch

_CONFIG_MODULES = (
    "torch._dynamo.config",
    "torch._functorch.config",
    "torch._inductor.config",
    "torch.compiler.config",
)

function_modes = torch._C._len_torch_function_stack


def leave_function_modes(depth: int) -> None:
    """Such as a ``with torch.device(...)`` that was entered and never left."""
    while function_modes() > depth:
        torch._C._pop_torch_function_stack()


def read() -> Iterator[tuple[str, object]]:
    """By the names that a report gives them."""
    yield "torch's default device or function modes", function_modes()
    yield "torch's dispatch modes", torch._C._len_torch_dispatch_stack()
    yield (
        "torch's hooks for saved tensors",
        torch._C._autograd._top_saved_tensors_default_hooks(True),
    )
    yield "torch's filling of new memory", torch._C._get_deterministic_fill_uninitialized_memory()
    members = vars(torch.nn.modules.module).items()
    hooks = (table for name, table in members if name.startswith("_global_"))
    yield "torch's global module hooks", [list(table) for table in hooks if isinstance(table, dict)]
    for name in _CONFIG_MODULES:
        if config := sys.modules.get(name):
            yield name, [_value_of(entry) for entry in config._config.values()]


def _value_of(entry: Any) -> object:
    """As torch's config would give it, which for hundreds of entries takes too long."""
    override = entry.user_override
    override = override.get() if isinstance(override, contextvars.ContextVar) else override
    return entry.default if type(override) is object else override
