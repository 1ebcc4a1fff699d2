"""Where NCCL differs from gloo in what the checks can see, going by torch's source."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from harness import backends, devices
from harness._compat import groups
from harness.collectives.calls import Call


def backend_of(group: dist.ProcessGroup, tensors: Sequence[Tensor]) -> backends.Backend:
    """The one that the group has for those tensors."""
    if not tensors or (backend := groups.backend_for(group, tensors[0].device)) is None:
        return backends.Backend("none")  # the group will refuse the call
    kind = devices.current()
    traits_of = kind.traits if tensors[0].device.type == kind.device_type else backends.named
    return traits_of(backend.name())


def communicators_of(group: dist.ProcessGroup, device: torch.device) -> tuple[bool, bool]:
    """Whether the group's is made lazily, and whether pairs of ranks have their own."""
    name = backends.names_in(groups.backend_spec(group)).get(device.type, "nccl")
    return backends.nccl_communicators(name, group.bound_device_id is not None, torch.__version__)


def blocks_in_wait(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether ``TORCH_NCCL_BLOCKING_WAIT`` was on as the group was made. NCCL does not tell."""
    told = getattr(groups.backend_for(group, device), "blocks_in_wait", None)
    return backends.nccl_flag("BLOCKING_WAIT") if told is None else bool(told)


def backend_among_several(group: dist.ProcessGroup, device: torch.device) -> str:
    """The name of the group's backend for that device. It is empty if the group has only one."""
    backend = groups.backend_for(group, device)
    names = {each.name() for each in groups.backends_of(group)}
    return backend.name() if backend is not None and len(names) > 1 else ""


def shared_name(group: dist.ProcessGroup) -> str:
    """A name that all members have for the group.

    torch 2.11 names a group that is split off a bound one by how many groups the rank is in.
    """
    world = dist.group.WORLD
    is_split = world is not None and world.bound_device_id and not group.group_name.isdigit()
    return group.group_desc if is_split else group.group_name


def check_list_length(call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """gloo refuses these. NCCL would write past the end of a buffer, or ignore a part of it."""
    lists = {"all_gather": (outputs, inputs), "reduce_scatter": (inputs, outputs)}
    if call.name in lists:
        many, few = map(len, lists[call.name])
        if many != few * len(call.ranks):
            raise ValueError(
                f"{call.name} got a list of {many} tensors in a group of {len(call.ranks)} ranks. "
                "Give it one for each rank."
            )
