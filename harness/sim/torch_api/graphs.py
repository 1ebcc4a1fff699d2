"""``torch.cuda.CUDAGraph``. A capture only records the launches, and a replay runs them."""

import contextlib
import itertools
import warnings
from typing import Any, NoReturn

import torch

from harness._util import callers
from harness._util.callers import where
from harness.sim.machine import limits, machine
from harness.sim.machine.captures import Capture, captures
from harness.sim.memory import usage
from harness.sim.memory.blocks import PoolId
from harness.sim.nccl import works
from harness.sim.ops import generators
from harness.sim.races.graph_memory import GraphMemory
from harness.sim.torch_api import statistics

_ERROR_MODES = ("default", "global", "thread_local", "relaxed")
_graph_numbers = itertools.count(1)


class CUDAGraph:
    """As on CUDA, it keeps its pool's memory, and none of the tensors that it uses."""

    _capture: Capture | None = None
    _memory: GraphMemory | None = None
    _is_captured = False

    def __init__(self, keep_graph: bool = False, num_rng_states: int = 8) -> None:
        pass

    def capture_begin(
        self,
        pool: PoolId | None = None,
        capture_error_mode: str = "global",
        check_input_liveness: bool = False,  # which every replay does
    ) -> None:
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, got "
                f"{capture_error_mode}"
            )
        if self._capture is not None:
            _refuse(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, "
                "create a new instance, or call reset()."
            )
        stream = machine.current_stream(index := machine.index_of())
        if stream.stream_id == 0:
            _refuse(
                "CUDA graphs must be captured on a non-default stream. Use torch.cuda.graph, which "
                "takes a side stream."
            )
        if stream in captures:
            captures[stream].refuse(
                "the operation cannot be performed in the present state",
                "The stream is capturing already, and captures cannot be nested",
            )
        # Captured work runs at a replay, so it cannot race with what is queued now.
        stream.wait(machine.devices[index].clock())
        capture = Capture(stream, (pool[0], pool[1]) if pool else (next(_graph_numbers), 0))
        with usage.by_device[index].locked() as allocator:
            allocator.private_pools[capture.pool_id].users += 1
        self._capture, self._memory = capture, GraphMemory(capture)
        machine.observers.add(self._memory)
        capture.join(stream)
        generators.join_capture(capture, generators.default_generator(index))

    def capture_end(self) -> None:
        capture, memory = self._capture, self._memory
        if capture is None or memory is None or self._is_captured:
            _refuse("Called CUDAGraph::capture_end without a capture_begin.")
        if machine.current_stream(capture.origin.device_index) is not capture.origin:
            _refuse("Capture must end on the same stream it began on.")
        machine.observers.remove(memory)
        generators.end_capture(capture)
        try:
            capture.end()
        except RuntimeError:
            self.reset()
            raise
        self._is_captured = True
        if not capture.steps:
            warnings.warn_explicit(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be "
                "captured on wrong device or stream.",
                UserWarning,
                *callers.user_line() or (__file__, 0),
            )

    def replay(self) -> None:
        capture, memory = self._captured("replay"), self._memory
        assert memory is not None
        stream = machine.current_stream(capture.origin.device_index)
        if stream in captures:
            captures[stream].refuse(
                "operation not permitted when stream is capturing",
                "One graph cannot be replayed in another's capture",
            )
        launch = machine.launch(stream, "CUDAGraph.replay", memory.begin_replay())
        machine.raise_late_error()
        generators.begin_replay(capture)
        with works.collecting() as launched:
            for step in capture.steps:
                step(launch)
        for work, _ in launched:
            work.wait()
        if launch is not None:
            machine.observers.tell("computed", launch)

    def pool(self) -> PoolId:
        return self._captured("pool").pool_id

    def instantiate(self) -> None:
        self._captured("instantiate")

    def reset(self) -> None:
        capture, self._capture, self._is_captured = self._capture, None, False
        if capture is not None:
            machine.observers.remove(self._memory)
            self._memory = None
            statistics.release_pool(capture.origin.device_index, capture.pool_id)

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # as the interpreter shuts down
            self.reset()

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Do nothing, since a generator joins a capture when it is first drawn from."""

    def enable_debug_mode(self) -> None:
        """Do nothing, since it only prepares ``debug_dump``."""

    def debug_dump(self, *args: Any) -> NoReturn:
        raise limits.refusal("Looking inside a CUDA graph", "CUDA driver", "Leave that out")

    raw_cuda_graph = raw_cuda_graph_exec = get_graph_data = debug_dump

    def _captured(self, method: str) -> Capture:
        if self._capture is None or not self._is_captured:
            _refuse(f"Called CUDAGraph::{method} without a preceding successful capture.")
        return self._capture


class AcceleratorGraph(CUDAGraph):
    """``torch.accelerator.Graph``, which captures the current stream in a ``with`` block."""

    def __init__(
        self,
        keep_graph: bool = False,
        *,
        pool: PoolId | None = None,
        capture_error_mode: str = "default",
    ) -> None:
        self.graph_pool, self.capture_error_mode = pool, capture_error_mode

    def capture_begin(self) -> None:  # type: ignore[override]
        super().capture_begin(self.graph_pool, self.capture_error_mode)

    def __enter__(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self.capture_begin()

    def __exit__(self, *details: object) -> None:
        self.capture_end()


def _refuse(words: str) -> NoReturn:
    raise RuntimeError(f"{words} Called at {where()}.")


def is_current_stream_capturing() -> bool:
    return bool(captures) and machine.current_stream(machine.current_index()) in captures


def abandon_captures() -> None:
    """Between tests: end what one has left open."""
    for capture in set(captures.values()):
        with contextlib.suppress(RuntimeError):
            capture.end()


def install() -> None:
    vars(torch.cuda)["CUDAGraph"] = CUDAGraph
    vars(torch.cuda.graphs).update(
        CUDAGraph=CUDAGraph,
        _graph_pool_handle=statistics.new_pool_id,
        _cuda_isCurrentStreamCapturing=is_current_stream_capturing,
    )
    vars(torch._C).update(
        _cuda_isCurrentStreamCapturing=is_current_stream_capturing, _host_emptyCache=lambda: None
    )
    if hasattr(torch.accelerator, "Graph"):
        vars(torch.accelerator)["Graph"] = AcceleratorGraph
