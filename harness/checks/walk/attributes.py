"""Where Python and torch keep an object's state. ``parts`` decides what to do with it."""

import types
from typing import Any

import torch
from torch import Tensor, nn

# Meshes, groups and FSDP's handles keep bookkeeping on the CPU, and none of it is the user's.
_MACHINERY = ("torch.distributed.", "torch._", "harness.", "_pytest.")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_PACKED = tuple(f"__torch__.torch.classes.{name}." for name in ("quantized", "rnn", "sparse"))


def is_machinery(value: object) -> bool:
    return type(value).__module__.startswith(_MACHINERY)


def is_plain(value: object) -> bool:
    """Whether its attributes are all of its state, as they are not under a base class in C."""
    constructors = (vars(kind).get("__new__") for kind in type(value).__mro__[:-1])
    in_c = any(isinstance(each, types.BuiltinFunctionType) for each in constructors)
    return not (in_c or is_machinery(value))


def has_equality(value: object) -> bool:
    kind: Any = type(value)
    return kind.__eq__ is not object.__eq__


def is_nested(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunctionSubclass():  # ShardedTensor refuses the attribute
        return tensor.is_nested


def of_instance(value: object) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType):
                    found[name] = getattr(value, name, None)
    return {str(name): each for name, each in found.items()}


def of_class(value: object) -> dict[str, Any]:
    """Such as a cache that all instances share. Those that the instance hides are left out."""
    kinds = (k for k in reversed(type(value).__mro__) if not k.__module__.startswith("torch."))
    hidden = getattr(value, "__dict__", {})
    return {
        name: member
        for kind in kinds
        for name, member in vars(kind).items()
        if isinstance(member, Tensor | list | tuple | dict | set | nn.Module)
        and not (name.startswith("__") or name in hidden)
    }


def of_tensor(tensor: Tensor) -> dict[str, Any]:
    """Its gradient, and the likes of Megatron's main_grad."""
    with torch._C.DisableTorchFunctionSubclass():  # ShardedTensor refuses these attributes
        gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    # The private ones are FSDP's and DTensor's own business.
    return {"grad": gradient} | {k: v for k, v in vars(tensor).items() if not k.startswith("_")}


def of_module(module: nn.Module) -> dict[str, Any]:
    found = {k: v for table in _MODULE_TABLES for k, v in getattr(module, table).items()}
    for name, value in (of_class(module) | of_instance(module)).items():
        if name not in _MODULE_TABLES and found.get(name) is not value:
            found[f"__dict__[{name!r}]" if name in found else name] = value
    return found


def of_packed_weights(value: object) -> list[Any] | None:
    """The weights that a quantized layer keeps in a C++ object. None for any other object."""
    if not isinstance(value, torch.ScriptObject):
        return None
    packed: Any = value
    if packed._type().qualified_name().startswith(_PACKED) and packed._has_method("__getstate__"):
        return list(packed.__getstate__()[0])
    return None


def extra_state(module: nn.Module) -> dict[str, Any]:
    """What a module itself saves beside parameters and buffers: packed weights, extra state.

    ``state_dict`` would tell as well, but its hooks gather, and rename, in a sharded model.
    """
    hooks = ("_save_to_state_dict", "get_extra_state")
    if isinstance(module, torch.jit.ScriptModule) or all(
        getattr(type(module), name) is getattr(nn.Module, name) for name in hooks
    ):
        return {}
    saved: dict[str, Any] = {}
    module._save_to_state_dict(saved, "", True)
    return {k: v for k, v in saved.items() if k not in (*module._parameters, *module._buffers)}
