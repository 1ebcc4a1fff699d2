"""Finding every tensor that an object holds, with the path that leads to it."""

import collections
import dataclasses
import functools
import logging
import types
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

_OPAQUE = (
    str,
    bytes,
    int,
    float,
    complex,
    type,
    types.ModuleType,
    types.FunctionType,
    logging.Logger,
)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque, ValuesView, ItemsView)
# Meshes, groups and FSDP's handles keep bookkeeping on the CPU, and none of it is the user's.
_MACHINERY = ("torch.distributed.", "torch._", "harness.", "_pytest.")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# Optimizers read these on the host, unless they are fused or capturable.
_HOST_STATE = ("step", "mu_product", "lr", "initial_lr", "betas")


class Found(NamedTuple):
    path: str
    tensor: torch.Tensor
    host_by_design: bool  # torch keeps it on the CPU on purpose


class _Step(NamedTuple):
    path: str
    value: Any
    in_optimizer: bool = False
    host_by_design: bool = False


def tensors_of(tree: Any) -> list[torch.Tensor]:
    """Only those in plain containers, such as a call's arguments, in order."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def tensors_in(root: object) -> Iterator[Found]:
    """Each tensor once, under its shortest path. Cycles and any depth are fine."""
    pending = collections.deque([_Step("", _unrolled(root))])
    seen: dict[int, object] = {}  # holds the objects, so that no id is used twice
    while pending:
        step = pending.popleft()
        if step.value is None or isinstance(step.value, _OPAQUE) or id(step.value) in seen:
            continue
        seen[id(step.value)] = step.value
        if isinstance(step.value, torch.Tensor):
            yield Found(step.path.lstrip("."), step.value, step.host_by_design)
        pending.extend(_children(step))


def _unrolled(root: object) -> object:
    """``model.parameters()`` may be given, alone or in a list. Other iterators are left unspent."""
    if type(root) in (list, tuple):
        assert isinstance(root, list | tuple)
        return [list(each) if isinstance(each, Iterator) else each for each in root]
    return list(root) if isinstance(root, Iterator) else root


def _children(step: _Step) -> Iterator[_Step]:
    path, value = step.path, step.value
    if isinstance(value, torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():  # ShardedTensor refuses these attributes
            gradient = value.grad if value.is_leaf or value.retains_grad else None
        yield _Step(f"{path}.grad", gradient)
        # Such as Megatron's main_grad. The private ones are FSDP's and DTensor's own business.
        public = {name: each for name, each in vars(value).items() if not name.startswith("_")}
        yield from (_Step(f"{path}.{name}", each) for name, each in public.items())
    elif isinstance(value, nn.Module):
        yield from _module_children(path, value)
    elif isinstance(value, Optimizer):
        yield from _optimizer_children(path, value)
    elif isinstance(value, PackedSequence):
        for name, field in value._asdict().items():
            yield _Step(f"{path}.{name}", field, host_by_design=name == "batch_sizes")
    elif isinstance(value, Mapping):
        for position, (key, entry) in enumerate(value.items()):
            yield _entry(step, position, key, entry)
            yield _Step(f"{path}.keys()[{position}]", key)
        if isinstance(value, dict):
            yield from _attribute_steps(path, value)
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from (_Step(f"{path}.{name}", getattr(value, name)) for name in value._fields)
    elif isinstance(value, _SEQUENCES):
        for position, entry in enumerate(value):
            yield step._replace(path=f"{path}[{position}]", value=entry)
        if isinstance(value, list | tuple):  # a subclass may have attributes too
            yield from _attribute_steps(path, value)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield _Step(f"{path}.flat", list(value.flat))
    elif isinstance(value, functools.partial):
        yield from (_Step(f"{path}.args", value.args), _Step(f"{path}.keywords", value.keywords))
    elif dataclasses.is_dataclass(value) or not type(value).__module__.startswith(_MACHINERY):
        yield from _attribute_steps(path, value)


def _entry(parent: _Step, position: int, key: object, value: object) -> _Step:
    if isinstance(key, torch.Tensor):  # optimizer.state is keyed by parameter
        return _Step(f"{parent.path}[{position}]", value, in_optimizer=True)
    words = str(key).split(".")  # distributed checkpoints flatten keys to "state.weight.step"
    in_optimizer = parent.in_optimizer or (len(words) > 1 and words[0] in ("state", "param_groups"))
    is_scalar = type(value) is not torch.Tensor or value.numel() == 1
    on_host = in_optimizer and words[-1] in _HOST_STATE and is_scalar
    opens_optimizer = key in ("state", "param_groups") and "param_groups" in parent.value
    opens_optimizer |= isinstance(value, Mapping) and "exp_avg" in value
    return _Step(f"{parent.path}[{key!r}]", value, in_optimizer or opens_optimizer, on_host)


def _module_children(path: str, module: nn.Module) -> Iterator[_Step]:
    for table in _MODULE_TABLES:
        for name, value in getattr(module, table).items():
            yield _Step(f"{path}[{name}]" if name.isdigit() else f"{path}.{name}", value)
    for name, value in (_class_attributes(module) | vars(module)).items():
        if name not in _MODULE_TABLES:
            yield _Step(f"{path}.{name}", value)


def _optimizer_children(path: str, optimizer: Optimizer) -> Iterator[_Step]:
    position = 0
    for index, group in enumerate(optimizer.param_groups):
        yield _Step(f"{path}.param_groups[{index}]", group, in_optimizer=True)
        on_host = not (group.get("fused") or group.get("capturable"))
        for parameter in group["params"]:
            for name, value in optimizer.state.get(parameter, {}).items():
                label = f"{path}.state[{position}][{name!r}]"
                yield _Step(label, value, host_by_design=on_host and name in _HOST_STATE)
            position += 1
    for name, value in vars(optimizer).items():  # ZeroRedundancyOptimizer holds another
        if name not in ("state", "param_groups"):
            yield _Step(f"{path}.{name}", value, in_optimizer=True)


def _class_attributes(value: object) -> dict[str, object]:
    """Such as a cache that all instances share."""
    kinds = (k for k in reversed(type(value).__mro__) if not k.__module__.startswith("torch."))
    return {
        name: member
        for kind in kinds
        for name, member in vars(kind).items()
        if isinstance(member, torch.Tensor | list | dict) and not name.startswith("__")
    }


def _attribute_steps(path: str, value: object) -> Iterator[_Step]:
    found = _class_attributes(value) | dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, member in vars(kind).items():
            if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(kind):
                found[name] = getattr(value, name, None)
    return (_Step(f"{path}.{name}", each) for name, each in found.items())
