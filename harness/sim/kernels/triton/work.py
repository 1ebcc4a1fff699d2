"""One launch of a kernel, bound to host views, so that it can also run later, or many times."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from harness._util import callers, regions
from harness.sim.kernels.triton import ir
from harness.sim.kernels.triton.buffers import Buffer, Fault, Memory
from harness.sim.kernels.triton.interpreter import Interpreter
from harness.sim.machine import limits, machine
from harness.sim.machine.observers import Touch
from harness.sim.memory import storages, values
from harness.sim.ops.rules import asserts
from harness.sim.ops.shapes_only import guesses
from harness.stand_ins import state

_MOST_PROGRAMS = 4096  # that run under shapes_only, where a few small tensors may mean much work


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


class Pointer(NamedTuple):
    """A tensor that a kernel is given, and what the kernel's code may do with it."""

    name: str
    host: Tensor
    is_read: bool
    is_written: bool


@dataclasses.dataclass
class Work:
    """It keeps the host's memory alive, and not the device's, which a CUDA graph must not hold.

    So its methods take the ``blocks``. Those and its pointers go by their places in the arguments.
    """

    code: Code
    grid: Sequence[int]
    device_index: int
    site: callers.Site
    arguments: list[Any] = dataclasses.field(default_factory=list)
    pointers: dict[int, Pointer] = dataclasses.field(default_factory=dict)

    def possible_touches(self, blocks: Mapping[int, Any]) -> list[Touch]:
        """Count all of each tensor that the code may read or write."""
        return [
            (blocks[at], storages.view_of(each.host), each.is_written)
            for at, each in self.pointers.items()
            if each.is_read or each.is_written
        ]

    def reach(self, blocks: Mapping[int, Any]) -> list[Touch]:
        """Count all of each storage, since nothing keeps a kernel within a view."""
        return [
            (blocks[at], regions.bytes_up_to(each.host.untyped_storage().nbytes()), each.is_written)
            for at, each in self.pointers.items()
        ]

    def run(self, blocks: Mapping[int, Any] | None = None) -> list[Touch]:
        """Run it. Given the blocks, return the elements that it has touched."""
        by_address: dict[int, Buffer] = {}  # since arguments may lie in one storage
        buffers = {}
        for at, each in self.pointers.items():
            storage = each.host.untyped_storage()
            buffer = Buffer(each.name, blocks and blocks[at], storage.data_ptr(), storage.nbytes())
            buffers[at] = by_address.setdefault(buffer.address, buffer)
        memory = Memory(buffers, self.device_index)
        interpreter = Interpreter(self.code.name, self.code.module, self.grid, memory)
        try:
            if not state.is_on:
                interpreter.run(self.arguments)
            elif not self._run_for_shapes(interpreter, buffers):
                return self.possible_touches(blocks) if blocks else []
        except Fault as fault:
            self._fail(interpreter, *fault.args)
        return [] if blocks is None else memory.touches()

    def _run_for_shapes(self, interpreter: Interpreter, buffers: Mapping[int, Buffer]) -> bool:
        """Run it if it is small, as an op would be. Return whether its inputs were true."""
        pointers = self.pointers.values()
        is_exact = not any(
            contents.is_missing or (each.is_read and contents.is_stand_in)
            for each in pointers
            if (contents := values.of(each.host)) is not None
        )
        if has_run := self._is_small():
            try:
                interpreter.run(self.arguments)
            except (Fault, NotImplementedError) as error:
                if is_exact and isinstance(error, Fault):
                    raise
                has_run = False
        for at, each in self.pointers.items():
            if has_run and is_exact:
                if buffers[at].is_overwritten():
                    values.note_written(each.host, is_stand_in=False)
            elif each.is_written:
                (guesses.keep_finite if has_run or each.is_read else values.overwrite)(each.host)
        return has_run and is_exact

    def _is_small(self) -> bool:
        if math.prod(self.grid) > _MOST_PROGRAMS or self.code.module.reaches_anywhere:
            return False
        pointers = self.pointers.values()
        # Integers steer the job, as a router's counts do, so they are worth some missing floats.
        steers = any(each.is_written and not values.is_float(each.host.dtype) for each in pointers)
        return all(
            steers and each.host.untyped_storage().nbytes() <= values.INTEGER_LIMIT
            for each in pointers
            if values.is_missing(each.host)
        )

    def _fail(self, interpreter: Interpreter, problem: str, words: str) -> NoReturn:
        culprit = f"the Triton kernel {self.code.name}"
        words = f"at {interpreter.op.line}, in program {interpreter.program}, {words}"
        if interpreter.op.name == "tt.assert":
            asserts.fail(culprit, words)
        error = torch.AcceleratorError(
            f"CUDA error: {problem}\nIt failed in {culprit}, called at "
            f"{callers.describe(callers.line_of(self.site))}: {words}. Check its mask and its "
            "strides. A GPU may instead go on, with another tensor's memory."
        )
        machine.observers.tell("faulted", error)
        raise error from None
