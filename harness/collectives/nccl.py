"""Where NCCL differs from gloo in what the checks can see, going by torch's source."""

import contextlib
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from harness.collectives.calls import Call

# To the host their works end at launch, and a wait only orders the caller's stream.
# A prefix of the backend's name: torch 2.16's default NCCL backend calls itself "nccl2".
STREAM_ORDERED = "nccl"
# From ncclDataType in NCCLUtils.hpp. Complex tensors travel as pairs of reals.
REDUCIBLE_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
REDUCIBLE_DTYPES = (
    *("float64", "float32", "float16", "bfloat16", *REDUCIBLE_FLOAT8),
    *("int64", "int32", "int8", "uint8", "bool", "complex128", "complex64", "complex32"),
)
DTYPES = (*REDUCIBLE_DTYPES, "float8_e4m3fnuz", "float8_e5m2fnuz")


def is_stream_ordered(group: dist.ProcessGroup, tensors: Sequence[Tensor]) -> bool:
    with contextlib.suppress(RuntimeError):  # it has no backend for that device, and will say so
        if tensors:
            return bool(group._get_backend(tensors[0].device).name().startswith(STREAM_ORDERED))
    return False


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
