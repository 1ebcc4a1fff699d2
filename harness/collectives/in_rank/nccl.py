"""Where NCCL differs from gloo in what the checks can see, going by torch's source."""

from collections.abc import Sequence
from typing import NamedTuple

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


class OrderRules(NamedTuple):
    """How one NCCL group orders its calls. The simulator and the replay both follow these."""

    is_lazy: bool  # its communicator is made by its first collective or batch
    has_pairs: bool  # two ranks have a communicator of their own for messages outside a batch
    blocks_in_wait: bool  # TORCH_NCCL_BLOCKING_WAIT

    @classmethod
    def of(cls, group: dist.ProcessGroup, device: torch.device) -> "OrderRules":
        name = backends.names_in(groups.backend_spec(group)).get(device.type, "nccl")
        is_bound = group.bound_device_id is not None
        # NCCL reads the flag as the group is made, but only the simulator's tells what it read.
        blocks = getattr(groups.backend_for(group, device), "blocks_in_wait", None)
        blocks = backends.nccl_flag("BLOCKING_WAIT") if blocks is None else blocks
        return cls(*backends.nccl_communicators(name, is_bound, torch.__version__), blocks)

    def uses_pair(self, *, is_message: bool, is_batched: bool) -> bool:
        """Whether a call goes to a pair's communicator in place of the group's."""
        return self.has_pairs and is_message and not is_batched

    def wait_blocks_host(self, *, is_async: bool, has_timeout: bool) -> bool:
        """A collective that is not async has no work, and so no wait that could."""
        return has_timeout or (self.blocks_in_wait and is_async)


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
