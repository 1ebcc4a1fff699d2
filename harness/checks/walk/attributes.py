"""Where Python and torch keep an object's state. ``parts`` decides what to do with it."""

import types
from typing import Any

from torch import Tensor, nn

from harness._compat import modules
from harness._compat.tensors import without_subclass_overrides

# Meshes, groups and FSDP's handles keep bookkeeping on the CPU, and none of it is the user's.
_INTERNAL_PACKAGES = ("torch.distributed.", "torch._", "harness.", "_pytest.")


def is_internal(value: object) -> bool:
    return type(value).__module__.startswith(_INTERNAL_PACKAGES)


def is_plain(value: object) -> bool:
    """Whether its attributes are all of its state, as they are not under a base class in C."""
    constructors = (vars(kind).get("__new__") for kind in type(value).__mro__[:-1])
    in_c = any(isinstance(each, types.BuiltinFunctionType) for each in constructors)
    return not (in_c or is_internal(value))


def has_equality(value: object) -> bool:
    kind: Any = type(value)
    return kind.__eq__ is not object.__eq__


def is_nested(tensor: Tensor) -> bool:
    with without_subclass_overrides():  # ShardedTensor refuses the attribute
        return tensor.is_nested


def of_instance(value: object) -> dict[str, object]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, member in vars(kind).items():
                if isinstance(member, types.MemberDescriptorType):
                    found[name] = getattr(value, name, None)
    return {str(name): each for name, each in found.items()}


def of_class(value: object) -> dict[str, object]:
    """The attributes of the value's class, such as a shared cache, less those that it hides."""
    kinds = (k for k in reversed(type(value).__mro__) if not k.__module__.startswith("torch."))
    hidden = getattr(value, "__dict__", {})
    return {
        name: member
        for kind in kinds
        for name, member in vars(kind).items()
        if isinstance(member, Tensor | list | tuple | dict | set | nn.Module)
        and not (name.startswith("__") or name in hidden)
    }


def of_tensor(tensor: Tensor) -> dict[str, object]:
    """The attributes of a tensor: its gradient, and the likes of Megatron's main_grad."""
    with without_subclass_overrides():  # ShardedTensor refuses these attributes
        gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    # The private ones are FSDP's and DTensor's own business.
    return {"grad": gradient} | {k: v for k, v in vars(tensor).items() if not k.startswith("_")}


def of_module(module: nn.Module) -> dict[str, object]:
    found = {k: v for table in modules.TABLES for k, v in getattr(module, table).items()}
    for name, value in (of_class(module) | of_instance(module)).items():
        if name not in modules.TABLES and found.get(name) is not value:
            found[f"__dict__[{name!r}]" if name in found else name] = value
    return found
