"""Running a kernel's IR: its programs one after another, and their loops and reductions."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from harness.sim.kernels.triton import accesses, arithmetic
from harness.sim.kernels.triton.buffers import Fault, Memory
from harness.sim.kernels.triton.formats import Array, unsigned
from harness.sim.kernels.triton.ir import Module, Op, Region, entry
from harness.sim.machine import limits

Values = Sequence[Array]
_ENDS = ("return", "yield", "condition")


class Interpreter:
    """One launch. After an error, ``op`` and ``program`` say where it was."""

    op: Op
    program = (0, 0, 0)

    def __init__(self, name: str, module: Module, grid: Sequence[int], memory: Memory) -> None:
        self._name, self._module, self._grid, self._memory = name, module, grid, memory
        self._values: dict[int, Array] = {}

    def run(self, arguments: Values) -> None:
        with np.errstate(all="ignore"):
            for z, y, x in itertools.product(*map(range, reversed(self._grid))):
                self.program = x, y, z
                self._run(self._module.kernel, arguments)

    def _run(self, region: Region, arguments: Values) -> Values:
        values, block = self._values, entry(region)
        while True:
            values.update(zip(block.arguments, arguments, strict=True))
            for op in block.ops:
                self.op, operands = op, [values[each] for each in op.operands]
                if op.run is None:
                    op.run = _runner_for(op)
                result = op.run(self, op, *operands)
                if len(op.results) == 1:
                    values[op.results[0]] = result[0] if type(result) is list else result
                elif op.results:
                    values.update(zip(op.results, result, strict=True))
            if not block.ops or not op.targets:
                return operands if block.ops and op.name.endswith(_ENDS) else []
            label, given = op.targets[len(op.targets) > 1 and not operands[0]]
            block, arguments = region[label], [values[each] for each in given]

    def _refuse(self, op: Op, *_: Array) -> NoReturn:
        what = op.find('symbol = "(.*?)"') or op.name
        raise limits.refusal(
            f"The Triton kernel {self._name}",
            f"equivalent of its {what} at {op.line}",
            "Write that line with triton.language's usual functions",
        )

    def _call(self, op: Op, *operands: Array) -> Values:
        return self._run(self._module.functions[op.callee], operands)

    def _if(self, op: Op, test: Array) -> Values:
        return self._run(op.regions[not test], ()) if test or len(op.regions) > 1 else []

    def _for(self, op: Op, *operands: Array) -> Values:
        bounds, carried = operands[:3], list(operands[3:])
        if op.text.startswith(" unsigned"):
            bounds = tuple(map(unsigned, bounds))
        for at in np.arange(*map(int, bounds), dtype=bounds[0].dtype).view(operands[0].dtype):
            carried = list(self._run(op.regions[0], [at, *carried]))
        return carried

    def _while(self, op: Op, *carried: Array) -> Values:
        while True:
            before, changes = carried, self._memory.changes
            goes_on, *passed = self._run(op.regions[0], carried)
            if not goes_on:
                return passed
            carried = tuple(self._run(op.regions[1], passed))
            if changes == self._memory.changes and all(map(np.array_equal, before, carried)):
                raise limits.refusal(
                    f"The Triton kernel {self._name}",
                    f"programs that run at once, so the loop at {op.line} would never end",
                    "Let a program wait only for those with lower ids",
                )

    def _each(self, op: Op, *operands: Array) -> Values:
        """Apply the op's function of scalars to whole arrays."""
        region, shape = op.regions[0], operands[0].shape
        if len(region) == 1 and not any(each.regions for each in entry(region).ops):
            results = self._run(region, operands)
            return [each if each.shape == shape else np.full(shape, each) for each in results]
        rows = [self._run(region, row) for row in zip(*(x.flat for x in operands), strict=True)]
        return [np.reshape(column, shape) for column in zip(*rows, strict=True)]

    def _map(self, op: Op, *operands: Array) -> Values:
        pack = op.number("pack")  # the function takes that many neighbours of each operand
        parts = self._each(op, *(x.reshape(-1)[at::pack] for x in operands for at in range(pack)))
        packs = (parts[at : at + pack] for at in range(0, len(parts), pack))
        return [np.stack(each, -1).reshape(operands[0].shape) for each in packs]

    def _reduce(self, op: Op, *operands: Array) -> Values:
        axis = op.number("axis")
        before = (slice(None),) * axis
        parts: Values = operands
        while parts[0].shape[axis] > 1:  # which is a power of two
            parts = self._each(
                op, *(x[(*before, slice(at, None, 2))] for at in (0, 1) for x in parts)
            )
        return [each[(*before, 0)] for each in parts]

    def _scan(self, op: Op, *operands: Array) -> Values:
        axis, step = op.number("axis"), -1 if "reverse = true" in op.text else 1
        parts, reach = [each.swapaxes(0, axis)[::step] for each in operands], 1
        while reach < len(parts[0]):
            ends = self._each(op, *(x[:-reach] for x in parts), *(x[reach:] for x in parts))
            parts = [np.concatenate([x[:reach], end]) for x, end in zip(parts, ends, strict=True)]
            reach *= 2
        return [each[::step].swapaxes(0, axis) for each in parts]

    def _assert(self, op: Op, test: Array) -> None:
        if not test.all():
            raise Fault("device-side assert triggered", op.string)

    def _print(self, op: Op, *operands: Array) -> None:
        print(f"pid {self.program}{op.string}", *operands, sep="")

    def _get_program_id(self, op: Op) -> Array:
        return np.int32(self.program["xyz".index(op.text[1])])

    def _get_num_programs(self, op: Op) -> Array:
        return np.int32(self._grid["xyz".index(op.text[1])])


_METHODS: dict[str, Callable[..., Any]] = {
    "scf.if": Interpreter._if,
    "scf.for": Interpreter._for,
    "scf.while": Interpreter._while,
    "tt.call": Interpreter._call,
    "tt.map_elementwise": Interpreter._map,
    "tt.reduce": Interpreter._reduce,
    "tt.scan": Interpreter._scan,
    "tt.assert": Interpreter._assert,
    "tt.print": Interpreter._print,
    "tt.get_program_id": Interpreter._get_program_id,
    "tt.get_num_programs": Interpreter._get_num_programs,
}


def _runner_for(op: Op) -> Callable[..., Any]:
    if op.targets or op.name.endswith(_ENDS):
        return lambda *_: None
    if (access := accesses.OPS.get(op.name)) is not None:
        return lambda self, *given: access(self._memory, *given)
    if (function := arithmetic.function_for(op)) is not None:
        return lambda self, op, *operands: function(*operands)
    return _METHODS.get(op.name, Interpreter._refuse)
