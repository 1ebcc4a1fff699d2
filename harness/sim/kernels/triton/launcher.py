"""Launching a compiled kernel on a simulated stream, as Triton's own launcher would on CUDA's."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.runtime import _allocation

from harness._util.callers import where
from harness.sim.kernels.triton import formats, ir
from harness.sim.kernels.triton.accesses import Descriptor
from harness.sim.kernels.triton.buffers import Buffer, Fault, Memory
from harness.sim.kernels.triton.interpreter import Interpreter
from harness.sim.machine import limits, machine
from harness.sim.machine.clocks import Stream
from harness.sim.machine.observers import Touch
from harness.sim.memory import pinning, storages, values
from harness.sim.ops.rules import asserts
from harness.sim.ops.shapes_only import guesses
from harness.stand_ins import state

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_MOST_PROGRAMS = 4096  # that are run under shapes_only, where few small tensors may mean much work


class Code:
    """A compiled kernel. Triton holds it where it would hold the handle of CUDA's function."""

    stages: dict[str, Any]  # what each stage of the compiler has made

    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def module(self) -> ir.Module:
        if "ttir" not in self.stages:
            raise limits.refusal(
                f"The kernel {self.name}",
                "way to run one without its Triton IR",
                "Write it with triton.jit and not Gluon, and unset TRITON_STORE_BINARY_ONLY",
            )
        return ir.Module(self.stages["ttir"])


class _Pointer(NamedTuple):
    """A tensor that a kernel is given, and what the kernel's code may do with it."""

    name: str
    block: Any
    host: Tensor
    is_read: bool
    is_written: bool
    is_pinned: bool


class Launcher:
    """Triton makes one for each compiled kernel, and calls it for each launch."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._metadata = source.signature, metadata

    def __call__(
        self, x: int, y: int, z: int, handle: int, code: Code, _: Any, facts: Any, *rest: Any
    ) -> None:
        on_entry, on_exit, *args = rest
        grid, index = (int(x), int(y), int(z)), machine.current_index()
        if scratch := self._metadata.global_scratch_size * self._metadata.num_ctas * x * y * z:
            _allocation._allocator.get()(scratch, self._metadata.global_scratch_align, handle)
        if on_entry is not None:
            on_entry(facts)
        work = _Work(code, grid, index, self._flatten(code, args))
        if math.prod(grid) > 0:
            if not all(0 < size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
                raise RuntimeError(
                    f"Triton Error [CUDA]: invalid argument. The grid of {code.name} is {grid}, "
                    f"and CUDA's largest is {_LARGEST_GRID}. Launched at {where()}."
                )
            _launch(work, machine.devices[index].stream((handle or 0) & 0xFFFF))
        if on_exit is not None:
            on_exit(facts)

    def _flatten(self, code: Code, args: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """Yield the name and the value of each parameter that the IR has."""
        has_tma = any(each.is_descriptor for each in code.module.parameters.types)

        def parts_of(kind: Any, value: Any) -> list[Any]:
            if isinstance(kind, tuple):
                return [part for pair in zip(kind, value, strict=True) for part in parts_of(*pair)]
            if not kind.startswith("tensordesc"):
                return [] if kind == "constexpr" else [value]
            if has_tma:
                return [value, *value.shape, *value.strides]
            return list(make_tensordesc_arg(value, None))

        for (name, kind), value in zip(self._signature.items(), args, strict=True):
            yield from ((name, part) for part in parts_of(kind, value))


class _Work:
    """One launch, bound to the host views of its tensors. Calling it runs the kernel."""

    def __init__(
        self, code: Code, grid: Sequence[int], index: int, given: Iterator[tuple[str, Any]]
    ) -> None:
        self.code, self._grid, self._index = code, grid, index
        self.pointers: dict[int, _Pointer] = {}
        types = code.module.parameters.types
        pairs = enumerate(zip(given, types, strict=True))
        self._arguments = [self._bind(at, *argument, kind) for at, (argument, kind) in pairs]

    def _bind(self, at: int, name: str, value: Any, kind: ir.Type) -> Any:
        if kind.is_descriptor:
            address = self._bind(at, name, value.base, ir.Type((), "", True, False))
            padding = math.nan if value.padding == "nan" else 0
            return Descriptor(address, value.shape, value.strides, padding)
        if not kind.is_pointer:
            return formats.scalar(value, kind.element)
        tensor = getattr(value, "base", value)  # of what triton.reinterpret returns
        if isinstance(tensor, Tensor):
            self.pointers[at] = self._pointer_to(at, name, tensor)
        return formats.scalar(value.data_ptr() if hasattr(value, "data_ptr") else value or 0, "i64")

    def _pointer_to(self, at: int, name: str, tensor: Tensor) -> _Pointer:
        module, current = self.code.module, torch.device("cuda", self._index)
        is_read, is_written = at in module.read, at in module.written
        is_pinned = tensor.is_cpu and tensor.is_pinned()
        if is_pinned:
            return _Pointer(name, pinning.block_of(tensor), tensor, is_read, is_written, True)
        if tensor.device != current and tensor.data_ptr():
            advice = "Move it there" if tensor.is_cpu else "Launch it under torch.cuda.device(...)"
            error = ValueError(
                f"Pointer argument (at {at}) cannot be accessed from Triton (cpu tensor?). In "
                f"{self.code.name}, {name!r} is on {tensor.device}, and the current device is "
                f"{current}. {advice}. Launched at {where()}."
            )
            machine.observers.tell("faulted", error)
            raise error
        backing = storages.backing_of(tensor.untyped_storage())
        host = storages.view_on_host(tensor, backing, storages.view_of(tensor), is_written, True)
        return _Pointer(name, backing, host, is_read, is_written, False)

    def possible_touches(self) -> list[Touch]:
        """Take each argument that the code reads or writes as a whole."""
        used = (each for each in self.pointers.values() if each.is_read or each.is_written)
        return [(each.block, storages.view_of(each.host), each.is_written) for each in used]

    def __call__(self) -> list[Touch]:
        if state.is_on and not self._has_values():
            for each in self.pointers.values():
                if each.is_written:
                    (guesses.keep_finite if each.is_read else values.overwrite)(each.host)
            return self.possible_touches()
        shared: dict[Any, Buffer] = {}  # since arguments may lie in one storage
        buffers = {}
        for at, each in self.pointers.items():
            storage = each.host.untyped_storage()
            buffer = Buffer(each.name, each.block, storage.data_ptr(), storage.nbytes())
            buffers[at] = shared.setdefault(each.block, buffer)
        self._interpret(memory := Memory(buffers, self._index))
        for at, each in self.pointers.items():
            if state.is_on and buffers[at].is_overwritten():
                values.note_written(each.host, is_stand_in=False)
        return memory.touches()

    def _has_values(self) -> bool:
        module = self.code.module
        if math.prod(self._grid) > _MOST_PROGRAMS or ir.ANYWHERE in module.read | module.written:
            return False
        return not any(
            contents.is_missing or (each.is_read and contents.is_stand_in)
            for each in self.pointers.values()
            if (contents := values.of(each.host)) is not None
        )

    def _interpret(self, memory: Memory) -> None:
        interpreter = Interpreter(self.code.name, self.code.module, self._grid, memory)
        try:
            interpreter.run(self._arguments)
        except Fault as fault:
            problem, words = fault.args
        else:
            return
        culprit = f"the Triton kernel {self.code.name}"
        words = f"at {interpreter.op.line}, in program {interpreter.program}, {words}"
        if interpreter.op.name == "tt.assert":
            asserts.fail(culprit, words)
        error = torch.AcceleratorError(
            f"CUDA error: {problem}\nIt failed in {culprit}, called at {where()}: {words}. Check "
            "its mask and its strides. A GPU may instead go on, with another tensor's memory."
        )
        machine.observers.tell("faulted", error)
        raise error


def _launch(work: _Work, stream: Stream) -> None:
    machine.raise_late_error()
    pinned = [each for each in work.pointers.values() if each.is_pinned]
    for each in pinned:
        machine.observers.tell("copying", each.host, each.is_written)
    # Only running it shows which elements it touches.
    if (launch := machine.launch(stream, work.code.name, work())) is not None:
        machine.observers.tell("computed", launch)
    machine.raise_late_error()
