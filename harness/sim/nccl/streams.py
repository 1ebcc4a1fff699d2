"""The streams that a group's calls run on."""

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch.distributed as dist

from harness.sim.machine import machine
from harness.sim.machine.clocks import Event, Launch, Stream
from harness.sim.machine.observers import Touch
from harness.sim.memory import storages
from harness.sim.nccl.operations import Operation

# The names by which a program knows c10d's ops, where dropping underscores does not give them.
_NAMES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "all_reduce_coalesced",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather_into_tensor",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor",
    "_reduce_scatter_base_": "reduce_scatter_tensor",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all_single",
}
_WITH_LISTS = ("allgather_", "reduce_scatter_")


def name_of(operation: Operation) -> str:
    return _NAMES.get(operation.name, operation.name.strip("_"))


class Request(NamedTuple):
    """What an operation asks of the GPU."""

    name: str
    touches: list[Touch]
    copied: list[Touch]  # by torch, after NCCL's kernel
    flat_bytes: int = 0  # of the one buffer that torch puts in place of a list

    @classmethod
    def of(cls, operation: Operation) -> "Request":
        """Call it while the operation still has the program's tensors."""
        name, (read, written) = operation.name, operation.read_and_written()
        reads = [touch for tensor in read for touch in storages.touches_of(tensor, False)]
        writes = [touch for tensor in written for touch in storages.touches_of(tensor, True)]
        # torch gathers an even list into one buffer, and then copies from that on its own stream.
        parts = (reads, writes) if operation.gathers_even_list() else (reads + writes, [])
        listed = operation.inputs if name == "reduce_scatter_" else operation.outputs
        is_flattened = name in _WITH_LISTS and len({each.shape for each in listed}) == 1
        flat_bytes = sum(each.nbytes for each in listed) if is_flattened else 0
        return cls(name_of(operation), *parts, flat_bytes)

    @classmethod
    def of_batch(cls, requests: Sequence["Request"], has_messages: bool) -> "Request":
        name = "batch_isend_irecv" if has_messages and len(requests) > 1 else requests[0].name
        touches = [touch for each in requests for touch in each.touches]
        return cls(name, touches, [touch for each in requests for touch in each.copied])


class GroupStreams:
    """One stream for each communicator, which also stands for the order of its calls."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._streams: dict[tuple[int, int | None], Stream] = {}  # by device, and pair's peer
        self._last_kernels: dict[Stream, Event] = {}

    def __iter__(self) -> Iterator[Stream]:
        return iter(tuple(self._streams.values()))

    def __contains__(self, stream: object) -> bool:
        return stream in tuple(self)

    def stream(self, index: int, pair: int | None) -> Stream:
        if (index, pair) not in self._streams:
            whose = self._name + ("" if pair is None else f" for messages with its rank {pair}")
            device = machine.devices[index]
            self._streams[index, pair] = device.new_group_stream(f"the stream of {whose}")
        return self._streams[index, pair]

    def launch(self, own: Stream, request: Request, is_async: bool) -> Launch | None:
        """Launch an async call on the communicator's stream, and any other on the current."""
        if machine.host is None:
            return None
        current = machine.current_stream(own.device_index)
        runner = own if is_async else current
        before = Event(current.clock()) if is_async else self._last_kernels.get(own, Event())
        machine.wait(runner, before)
        launch = machine.launch(runner, request.name, request.touches)
        self._last_kernels[own] = kernel_end = Event(runner.clock())
        if not is_async:
            own.wait(kernel_end.clock)
        return machine.launch(runner, request.name, request.copied) if request.copied else launch


def of(group: dist.ProcessGroup, owner: object) -> GroupStreams:
    """``owner`` is the group's communicator, which may serve several, or else the group."""
    if (streams := by_owner.get(owner)) is None:
        name = "the default group" if group is dist.group.WORLD else f"group {group.group_name!r}"
        streams = by_owner[owner] = GroupStreams(name)
    return streams


by_owner = weakref.WeakKeyDictionary[object, GroupStreams]()
