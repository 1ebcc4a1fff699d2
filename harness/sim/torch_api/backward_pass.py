"""Where each node of a backward pass runs: on its gradients' device and its forward op's stream.

torch's engine believes that the simulator has one device and one stream, so this does what the
engine would do on CUDA.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from harness._util.patching import wrap
from harness.sim.machine import Thread, machine
from harness.sim.machine.clocks import Stream
from harness.sim.machine.state import Streams
from harness.sim.memory import storages, usage
from harness.sim.torch_api import stream_history
from harness.stand_ins import plain_parts

_STREAMS = "harness.streams"  # in the metadata of a leaf's node, which has no number
_has_moved_leaves = False  # whether DDP has tied any leaves to a side stream


def follow(roots: Any, gradients: Any, stack: contextlib.ExitStack) -> None:
    """Follow this thread's backward pass from those roots, until ``stack`` closes."""
    thread, index = machine.here.thread, machine.current_index()
    stack.callback(setattr, thread, "follow", thread.follow)  # of a pass that this one runs within
    thread.follow = None
    has_others = any(each.allocated for at, each in tuple(usage.by_device.items()) if at != index)
    if has_others or thread.streams or _has_moved_leaves or stream_history.has_side_streams():
        _Pass(thread).begin(roots, gradients, stack, has_others)


def _stream_in(streams: Streams, index: int) -> Stream:
    return streams.get(index) or machine.devices[index].default_stream


class _Pass:
    """One backward pass."""

    def __init__(self, thread: Thread) -> None:
        self._thread = thread
        self._callers, self._callers_index = thread.streams, thread.index
        self._indexes: dict[Node, int] = {}  # a node on the CPU has none, and keeps the caller's
        self._outer = self._running = torch._C._current_autograd_node()
        self._streams: dict[Node, Streams] = {}
        self._filled: set[tuple[Node, int]] = set()  # inputs that a further gradient is added to
        self._ends: dict[Node, set[Stream]] = {}  # have got gradients, and passed none on
        self._owed: list[tuple[Stream, Stream]] = []  # waits, once the sums are done

    def begin(
        self, roots: Any, gradients: Any, stack: contextlib.ExitStack, is_needed: bool
    ) -> None:
        given = [
            (get_gradient_edge(root) if isinstance(root, Tensor) else root, gradient)
            for root, gradient in zip(roots, gradients, strict=False)
            if not isinstance(root, Tensor) or root.requires_grad
        ]
        edges = self._walk(edge.node for edge, _ in given)
        if not is_needed and all(streams == self._callers for streams in self._streams.values()):
            return
        for node, onward in edges.items():
            hook = functools.partial(self._pass_on, node, onward)
            stack.enter_context(node.register_hook(hook))
        for edge, gradient in given:
            self._hand_over(gradient, self._callers, edge.node, edge.output_nr)
        stack.enter_context(machine.observers.including(self))
        stack.callback(self._end)
        self._thread.follow = self._follow

    def _walk(self, roots: Iterable[Node]) -> dict[Node, Any]:
        """Find each node's streams, and return the edges of those that have any."""
        edges: dict[Node, Any] = {}
        first_users: dict[Node, int] = {}
        waiting = [(root, torch.autograd._get_sequence_nr()) for root in roots]
        while waiting:
            node, user = waiting.pop()
            if node in edges:
                continue
            if onward := node.next_functions:
                edges[node], number = onward, node._sequence_nr()
                self._streams[node] = stream_history.at(number)
                waiting += ((each, number) for each, _ in onward if each is not None)
            else:
                first_users[node] = min(user, first_users.get(node, user))
        for leaf, number in first_users.items():  # whose first use has made the leaf's node
            metadata: Any = leaf.metadata
            self._streams[leaf] = metadata.setdefault(_STREAMS, stream_history.at(number))
        return edges

    def _follow(self) -> None:
        node = torch._C._current_autograd_node()
        if node is not self._running:
            self._running = node
            if node is self._outer:  # the final callbacks have begun
                self._end()
            elif node in self._streams:
                self._thread.index = self._indexes.get(node, self._callers_index)
                self._switch(self._streams[node])

    def _switch(self, streams: Streams) -> None:
        while self._owed:
            waiter, other = self._owed.pop()
            machine.wait(waiter, machine.record(other))
        self._thread.streams = streams
        stream_history.note(streams)  # for the nodes of a second derivative

    def _pass_on(self, node: Node, edges: Any, gradients: Any, _: object) -> None:
        self._follow()
        self._ends.pop(node, None)
        summers: dict[int, Stream] = {}
        for (onward, slot), gradient in zip(edges, gradients, strict=False):
            is_summed = (onward, slot) in self._filled
            consumer = self._hand_over(gradient, self._streams[node], onward, slot)
            if is_summed and consumer is not None:
                # Each sum runs on its consumer's stream. If they differ, one stands in for all.
                summer = summers.setdefault(consumer.device_index, consumer)
                if summer is not consumer:
                    machine.wait(summer, machine.record(consumer))
                    self._owed.append((consumer, summer))
        self._thread.streams = {**self._thread.streams, **summers}

    def _hand_over(
        self, gradient: object, streams: Streams, node: Node | None, slot: int
    ) -> Stream | None:
        if node is None or not isinstance(gradient, Tensor) or gradient.device.type != "cuda":
            return None
        index = self._indexes[node] = gradient.device.index
        producer, consumer = _stream_in(streams, index), _stream_in(self._streams[node], index)
        if producer is not consumer:
            machine.wait(consumer, machine.record(producer))
            for part in plain_parts(gradient):
                if part.is_cuda:
                    storages.record_stream(part, consumer)
        self._filled.add((node, slot))
        self._ends.setdefault(node, set()).add(consumer)
        return consumer

    def created(self, tensor: Tensor) -> None:
        """As an observer: record what the engine allocates on the streams that are owed a wait."""
        if machine.here.thread is self._thread:
            for consumer, _ in self._owed:  # it may be that stream's sum, made by its stand-in
                storages.record_stream(tensor, consumer)

    def _end(self) -> None:
        self._switch(self._callers)
        ends, self._ends = self._ends, {}
        for stream in set().union(*ends.values()):
            machine.wait(_stream_in(self._callers, stream.device_index), machine.record(stream))


def install() -> None:
    @wrap(DistributedDataParallel, "_ddp_init_helper")
    def keep_leaves(original: Any, model: Any, parameters: Any, /, *args: Any) -> None:
        """Tie the leaves' nodes, which DDP holds, to the streams that are current now."""
        global _has_moved_leaves
        original(model, parameters, *args)
        streams = machine.here.thread.streams
        _has_moved_leaves |= bool(streams)
        for parameter in parameters:
            metadata: Any = get_gradient_edge(parameter).node.metadata
            metadata.setdefault(_STREAMS, streams)
