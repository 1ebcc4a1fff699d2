"""Finding every tensor that an object holds, and whether torch keeps it on the CPU on purpose."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer

from harness.checks import walk

# Optimizers read these on the host, unless they are fused or capturable.
_HOST_STATE = ("step", "mu_product", "lr", "initial_lr", "betas")


class Found(NamedTuple):
    """A tensor, and the path to it from the object that was searched."""

    path: str
    tensor: torch.Tensor
    host_by_design: bool  # torch keeps it on the CPU on purpose


def tensors_in(root: object) -> Iterator[Found]:
    """Find each tensor that an object holds, once, under its shortest path."""
    for each in walk.reached(_unrolled(root)):
        if isinstance(each.part.value, torch.Tensor):
            yield Found(each.path.lstrip("."), each.part.value, _is_host_by_design(each))


def _unrolled(root: object) -> object:
    """Turn an iterator such as ``model.parameters()``, alone or in a list, into a list.

    Other iterators are left unspent.
    """
    if type(root) in (list, tuple):
        assert isinstance(root, list | tuple)
        return [list(each) if isinstance(each, Iterator) else each for each in root]
    return list(root) if isinstance(root, Iterator) else root


def _is_host_by_design(tensor: walk.Reached) -> bool:
    value, holder = tensor.part.value, tensor.holder
    if holder is not None and isinstance(holder.part.value, PackedSequence):
        return value is holder.part.value.batch_sizes
    if type(value) is torch.Tensor and value.numel() != 1:
        return False
    entry = tensor
    while entry.holder is not None and entry.part.role is walk.Role.ITEM:  # one of the betas
        entry = entry.holder
    if entry.part.role is not walk.Role.ENTRY or _words(entry)[-1] not in _HOST_STATE:
        return False
    return _is_optimizer_state(entry) and not _is_kept_on_device(entry)


def _words(entry: walk.Reached) -> list[str]:
    """Split the entry's key at its dots, since checkpoints flatten keys to "state.weight.step"."""
    return entry.part.key.split(".") if isinstance(entry.part.key, str) else [""]


def _is_optimizer_state(entry: walk.Reached) -> bool:
    while (holder := entry.holder) is not None:
        first, *others = _words(entry)
        container = holder.part.value
        if isinstance(container, Optimizer) or isinstance(entry.part.key, torch.Tensor):
            return True  # optimizer.state is keyed by parameter
        if isinstance(container, Mapping):
            is_section = first in ("state", "param_groups")
            if is_section and (others or "param_groups" in container):
                return True
            if holder.holder is not None and "exp_avg" in container:
                return True
        elif entry.part.role is not walk.Role.ITEM:
            return False
        entry = holder
    return False


def _is_kept_on_device(entry: walk.Reached) -> bool:
    """Whether it is ``optimizer.state[parameter][name]``, in a fused or capturable group."""
    own = entry.holder
    optimizer = own and own.holder and own.holder.holder and own.holder.holder.part.value
    return isinstance(optimizer, Optimizer) and any(
        own is not None and own.part.key is parameter
        for group in optimizer.param_groups
        if group.get("fused") or group.get("capturable")
        for parameter in group["params"]
    )
