"""Compiled code that changes streams. Dynamo only labels each node, for Inductor to obey."""

from typing import Any

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from harness.sim.machine import machine
from harness.sim.memory import storages
from harness.sim.torch_api import streams


def _label_of(node: fx.Node) -> int | None:
    label: int | None = node.meta.get("custom", {}).get("stream")
    return label


def _stream_for(label: int) -> Any:
    from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index

    return get_external_object_by_index(label)


class _OnStreams(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        label = _label_of(node)
        with streams.stream(None if label is None else _stream_for(label)):
            # When the graph's own values are freed is the compiler's affair, not the program's.
            own = [self.env[each] for each in node.all_input_nodes if each.op != "placeholder"]
            for value in tree_leaves(own):
                if type(value) is Tensor and value.device.type == "cuda":
                    storages.record_stream(value, machine.current_stream(value.device.index))
            return super().run_node(node)


def compile_part(graph: fx.GraphModule, inputs: list[Any]) -> Any:
    """Compile AOTAutograd's forward or backward graph."""
    from torch._dynamo.backends.debugging import boxed_nop

    if all(_label_of(node) is None for node in graph.graph.nodes):
        return boxed_nop(graph, inputs)

    def run(arguments: list[Any]) -> Any:
        interpreter = _OnStreams(graph)
        interpreter.extra_traceback = False  # which would rewrite a race's report
        return interpreter.boxed_run(arguments)

    vars(run)["_boxed_call"] = True
    return run
