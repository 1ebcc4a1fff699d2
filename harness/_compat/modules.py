"""Private parts of ``nn.Module``."""

from typing import Any

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm
TABLES = ("_parameters", "_buffers", "_modules")  # the attributes that hold what is registered
_PACKED = tuple(f"__torch__.torch.classes.{name}." for name in ("quantized", "rnn", "sparse"))


# Unlike named_parameters and its kin, these keep duplicates and None, and no wrapper renames them.


def own_parameters(module: nn.Module) -> dict[str, Tensor | None]:
    return dict(module._parameters.items())


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return dict(module._buffers.items())


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return dict(module._modules.items())


def extra_state(module: nn.Module) -> dict[str, object]:
    """What a module itself saves beside parameters and buffers: packed weights, extra state.

    ``state_dict`` would tell as well, but its hooks gather, and rename, in a sharded model.
    """
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule) or (
        kind._save_to_state_dict is nn.Module._save_to_state_dict
        and kind.get_extra_state is nn.Module.get_extra_state
    ):
        return {}
    saved: dict[str, object] = {}
    module._save_to_state_dict(saved, "", True)
    return {k: v for k, v in saved.items() if k not in (*module._parameters, *module._buffers)}


def packed_weights(value: object) -> list[object] | None:
    """The weights that a quantized layer keeps in a C++ object. None for any other object."""
    if not isinstance(value, torch.ScriptObject):
        return None
    packed: Any = value
    if packed._type().qualified_name().startswith(_PACKED) and packed._has_method("__getstate__"):
        return list(packed.__getstate__()[0])
    return None
