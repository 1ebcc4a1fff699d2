"""``torch.compile(mode="reduce-overhead")``. Its graphs reuse the memory of earlier outputs.

No graph is recorded. This follows torch's rule for when a new step begins, and judges the outputs.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness._util.callers import where
from harness._util.imports import once_imported
from harness.sim.memory import storages
from harness.sim.races import findings
from harness.sim.races.graph_memory import overwritten
from harness.stand_ins import plain_parts

_WORDS = "accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run: "


class _Step:
    """The compiled calls on one device whose outputs are valid together."""

    def __init__(self, number: tuple[bool, int]) -> None:
        self.number = number
        self.outputs = weakref.WeakSet[storages.Backing]()
        self.awaits_backward = False

    def note_backward(self, *_: object) -> None:
        self.awaits_backward = False


class _Steps:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.marks = 0
        self.latest: dict[int, _Step] = {}  # by device

    def mark(self) -> None:
        self.marks += 1

    def enter(self, index: int) -> _Step:
        """Each outermost compiled call begins a step, unless the program marks them itself."""
        calls = torch._dynamo.mutation_guard.GenerationTracker.generation
        step, number = self.latest.get(index), (bool(self.marks), self.marks or calls)
        if step is None or (step.number != number and (self.marks or not step.awaits_backward)):
            for output in step.outputs if step and findings.is_on else ():
                why = (
                    f"the compiled call at {where()} has reused its memory. Clone it before that "
                    "call, outside torch.compile"
                )
                overwritten.add(output, why, _WORDS)
            step = self.latest[index] = _Step(number)
        step.number = number
        return step


steps = _Steps()


def _tensors_in(value: Any) -> list[Tensor]:
    return [part for each in tree_leaves(value) for part in plain_parts(each)]


def _run(compiled: Callable[..., Any], /, *args: Any) -> Any:
    inputs = _tensors_in(args)
    step = steps.enter(inputs[0].device.index)
    versions = [(each, each._version) for each in inputs if not each.is_inference()]
    result = compiled(*args)
    # torch records no graph of code that writes to its inputs, unless they are a module's own.
    if any(t._version != before and not _is_static(t) for t, before in versions):
        return result
    given = {id(each.untyped_storage()) for each in inputs}
    for output in _tensors_in(result):
        if output.is_cuda and id(storage := output.untyped_storage()) not in given:
            step.outputs.add(storages.backing_of(storage))
    for output in tree_leaves(result):
        if isinstance(output, Tensor) and output.grad_fn is not None:
            step.awaits_backward = True
            output.grad_fn.register_prehook(step.note_backward)
    return result


def _is_static(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def reusing_outputs(compiled: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """Wrap a compiled graph. torch records none that has inputs on the CPU, or on two GPUs."""
    tensors = _tensors_in(inputs)
    is_on_one_gpu = len({each.device for each in tensors}) == 1 and tensors[0].is_cuda
    return functools.partial(_run, compiled) if is_on_one_gpu else compiled


def _cudagraphify(
    model: Any, *_: Any, device_index: int, is_backward: bool, is_inference: bool, **__: Any
) -> Callable[[list[Any]], Any]:
    """Serve ``backend="cudagraphs"``, which hands over the forward and the backward apart."""

    def run(inputs: list[Any]) -> Any:
        result = model(inputs) if is_backward else _run(lambda *args: model([*args]), *inputs)
        if not is_inference and (step := steps.latest.get(device_index)):
            step.awaits_backward = not is_backward
        return result

    return run


def _replace_module(_: object) -> None:
    # Every reset of Dynamo imports this where there is CUDA, and a CPU build cannot load it.
    trees = types.ModuleType("torch._inductor.cudagraph_trees")
    vars(trees).update(
        reset_cudagraph_trees=steps.reset,
        mark_step_begin=steps.mark,
        mark_running_backward=lambda *args: None,
        get_manager=lambda *args, **kwargs: None,
        cudagraphify_impl=_cudagraphify,
    )
    sys.modules[trees.__name__] = vars(torch._inductor)["cudagraph_trees"] = trees


def install() -> None:
    once_imported("torch._dynamo", _replace_module)
