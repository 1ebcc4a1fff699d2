"""Backward's streams: a node runs on its forward op's, and the engine passes gradients between.

torch's engine believes that the simulator has one stream, so this does what it would do on CUDA.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from harness._util.patching import wrap
from harness.sim import machine, memory
from harness.sim.races import collectives, history, tracking
from harness.sim.races.clocks import Timeline
from harness.sim.races.tracking import Streams

_STREAMS = "harness.streams"  # in the metadata of a leaf's node, which has no number
_has_moved_leaves = False  # whether DDP has tied any leaves to a side stream


def follow(roots: Any, gradients: Any, stack: contextlib.ExitStack) -> None:
    """Until ``stack`` closes, this thread runs a backward pass from those roots."""
    if tracking.current_host() is None:
        return
    thread = tracking.here.thread
    if thread.follow is not None:  # a pass within a node of another
        thread.follow()
    stack.callback(setattr, thread, "follow", thread.follow)
    thread.follow = None
    if thread.streams or _has_moved_leaves or history.has_side_streams():
        _Pass(thread).begin(roots, gradients, stack)


def _timeline(streams: Streams, index: int) -> Timeline:
    return streams.get(index) or tracking.defaults[index]


def _plain_parts(gradient: object) -> list[Tensor]:
    if is_traceable_wrapper_subclass(gradient):  # such as a DTensor
        names, _ = gradient.__tensor_flatten__()
        return [part for name in names for part in _plain_parts(getattr(gradient, name))]
    return [gradient] if isinstance(gradient, Tensor) else []


class _Pass:
    """One backward pass."""

    def __init__(self, thread: tracking.Thread) -> None:
        self._thread = thread
        self._callers = thread.streams
        self._outer = self._running = torch._C._current_autograd_node()
        self._streams: dict[Node, Streams] = {}
        self._filled: set[tuple[Node, int]] = set()  # inputs that a further gradient is added to
        self._ends: dict[Node, set[Timeline]] = {}  # have got gradients, and passed none on
        self._owed: list[tuple[Timeline, Timeline]] = []  # waits, once the sums are done

    def begin(self, roots: Any, gradients: Any, stack: contextlib.ExitStack) -> None:
        given = [
            (get_gradient_edge(root) if isinstance(root, Tensor) else root, gradient)
            for root, gradient in zip(roots, gradients, strict=False)
            if not isinstance(root, Tensor) or root.requires_grad
        ]
        edges = self._walk(edge.node for edge, _ in given)
        if all(streams == self._callers for streams in self._streams.values()):
            return
        for node, onward in edges.items():
            hook = functools.partial(self._pass_on, node, onward)
            stack.enter_context(node.register_hook(hook))
        for edge, gradient in given:
            self._hand_over(gradient, self._callers, edge.node, edge.output_nr)
        memory.observers.append(self._note_allocation)
        stack.callback(memory.observers.remove, self._note_allocation)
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
                self._streams[node] = history.at(number)
                waiting += ((each, number) for each, _ in onward if each is not None)
            else:
                first_users[node] = min(user, first_users.get(node, user))
        for leaf, number in first_users.items():  # whose first use has made the leaf's node
            metadata: Any = leaf.metadata
            self._streams[leaf] = metadata.setdefault(_STREAMS, history.at(number))
        return edges

    def _follow(self) -> None:
        node = torch._C._current_autograd_node()
        if node is not self._running:
            self._running = node
            if node is self._outer:  # the final callbacks have begun
                self._end()
            elif node in self._streams:
                self._switch(self._streams[node])

    def _switch(self, streams: Streams) -> None:
        while self._owed:
            waiter, other = self._owed.pop()
            tracking.wait(waiter, other.record())
        self._thread.streams = streams
        history.note(streams)  # for the nodes of a second derivative

    def _pass_on(self, node: Node, edges: Any, gradients: Any, _: object) -> None:
        self._follow()
        self._ends.pop(node, None)
        summers: dict[int, Timeline] = {}
        for (onward, slot), gradient in zip(edges, gradients, strict=False):
            is_summed = (onward, slot) in self._filled
            consumer = self._hand_over(gradient, self._streams[node], onward, slot)
            if is_summed and consumer is not None:
                # Each sum runs on its consumer's stream. If they differ, one stands in for all.
                summer = summers.setdefault(consumer.device, consumer)
                if summer is not consumer:
                    tracking.wait(summer, consumer.record())
                    self._owed.append((consumer, summer))
        self._thread.streams = {**self._thread.streams, **summers}

    def _hand_over(
        self, gradient: object, streams: Streams, node: Node | None, slot: int
    ) -> Timeline | None:
        if node is None or not isinstance(gradient, Tensor) or gradient.device.type != machine.TYPE:
            return None
        index = gradient.device.index
        producer, consumer = _timeline(streams, index), _timeline(self._streams[node], index)
        if producer is not consumer:
            tracking.wait(consumer, producer.record())
            for buffer in collectives.buffers_in(_plain_parts(gradient)):
                buffer.record_stream(consumer)
        self._filled.add((node, slot))
        self._ends.setdefault(node, set()).add(consumer)
        return consumer

    def _note_allocation(self, tensor: Tensor) -> None:
        buffer = memory.backing_of(tensor.untyped_storage()).buffer
        if buffer is not None and tracking.here.thread is self._thread:
            buffer.is_autograds = True
            for consumer, _ in self._owed:  # it may be that stream's sum, made by its stand-in
                buffer.record_stream(consumer)

    def _end(self) -> None:
        self._switch(self._callers)
        ends, self._ends = self._ends, {}
        for timeline in set().union(*ends.values()):
            tracking.wait(_timeline(self._callers, timeline.device), timeline.record())


def install() -> None:
    @wrap(DistributedDataParallel, "_ddp_init_helper")
    def keep_leaves(original: Any, model: Any, parameters: Any, /, *args: Any) -> None:
        """DDP holds the leaves' nodes, which so stay on the streams that are current now."""
        global _has_moved_leaves
        original(model, parameters, *args)
        streams = tracking.here.thread.streams
        _has_moved_leaves |= bool(streams)
        for parameter in parameters:
            metadata: Any = get_gradient_edge(parameter).node.metadata
            metadata.setdefault(_STREAMS, streams)
