"""The memory that one launch of a kernel reaches: its bounds, and which elements were touched."""

import enum
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from harness._util import regions
from harness.sim.kernels.triton.formats import Array
from harness.sim.kernels.triton.ir import ANYWHERE, Op
from harness.sim.machine.observers import Touch
from harness.sim.memory.storages import Backing


class Fault(Exception):
    """What stops a kernel on a GPU: CUDA's words for it, and then ours."""


class Use(enum.Enum):
    """How a kernel touches an element."""

    READ = enum.auto()
    WRITE = enum.auto()
    ATOMIC = enum.auto()


class Buffer:
    """One storage. ``block`` is what the race checker knows it by."""

    def __init__(self, name: str, block: Any, address: int, nbytes: int) -> None:
        self.name, self.block, self.address, self.nbytes = name, block, address, nbytes
        self._marks: dict[tuple[int, Use], Array] = {}  # by element size too
        self._arrays: dict[np.dtype[Any], Array] = {}

    def elements(self, dtype: np.dtype[Any]) -> Array:
        if dtype not in self._arrays:
            view = (self.nbytes // dtype.itemsize,), (1,), 0, dtype
            self._arrays[dtype] = regions.as_array(view, self.address or 1).view(dtype)
        return self._arrays[dtype]

    def mark(self, indexes: Array, size: int, use: Use) -> None:
        if (size, use) not in self._marks:
            self._marks[size, use] = np.zeros(self.nbytes // size, bool)
        self._marks[size, use][indexes] = True

    def is_overwritten(self) -> bool:
        return any(use is Use.WRITE and marks.all() for (_, use), marks in self._marks.items())

    def touches(self) -> Iterator[Touch]:
        for (size, use), marks in self._marks.items():
            first, end = int(marks.argmax()), len(marks) - int(marks[::-1].argmax())
            region: regions.Region = (end - first,), (1,), first, np.dtype(f"u{size}")
            if use is Use.ATOMIC or not marks[first:end].all():
                pick = functools.partial(_marked, np.packbits(marks[first:end]))
                kind = regions.Atomic if use is Use.ATOMIC else regions.Picked
                region = kind(regions.view_of(region), pick)
            yield self.block, region, use is not Use.READ


def _marked(packed: Array, starts: Array) -> Array:
    return starts[np.unpackbits(packed, count=len(starts)).view(bool)]


class _Part(NamedTuple):
    """The lanes of an access that lie in one buffer."""

    elements: Array
    indexes: Array
    lanes: Array


class Memory:
    """All of a launch's buffers, by the places of the arguments that point into them."""

    def __init__(self, arguments: Mapping[int, Buffer], device_index: int) -> None:
        self._arguments, self._device_index = arguments, device_index
        self._others: list[Buffer] = []
        self.changes = 0  # it grows with every access that may have changed a value

    def touches(self) -> list[Touch]:
        buffers = dict.fromkeys([*self._arguments.values(), *self._others])
        return [touch for each in buffers for touch in each.touches()]

    def load(self, op: Op, dtype: np.dtype[Any], pointers: Array) -> Array:
        found = np.empty(pointers.shape, dtype)
        for elements, indexes, lanes in self._locate(op, dtype, pointers, Use.READ):
            found[lanes] = elements[indexes]
        return found

    def store(self, op: Op, pointers: Array, bits: Array) -> None:
        self.changes += 1
        for elements, indexes, lanes in self._locate(op, bits.dtype, pointers, Use.WRITE):
            elements[indexes] = bits[lanes]

    def update(
        self, op: Op, pointers: Array, change: Callable[..., Array], *operands: Array
    ) -> Array:
        """Change each element atomically, and return what each lane found there."""
        found = np.empty(pointers.shape, operands[0].dtype)
        for turn in _turns(pointers):
            for elements, indexes, part in self._locate(
                op, found.dtype, pointers[turn], Use.ATOMIC
            ):
                found[lanes := turn[part]] = old = elements[indexes]
                elements[indexes] = new = change(old, *(each[lanes] for each in operands))
                self.changes += old.tobytes() != new.tobytes()
        return found

    def _locate(self, op: Op, dtype: np.dtype[Any], pointers: Array, use: Use) -> list[_Part]:
        """Find a flat array of addresses in the buffers that the op's pointer derives from."""
        parts: list[_Part] = []
        size, is_found = dtype.itemsize, False
        if not pointers.size:
            return parts
        if np.bitwise_or.reduce(pointers) % size:
            raise Fault("misaligned address", f"an address is no multiple of {size} bytes")
        for buffer in self._candidates(op):
            indexes = (pointers - buffer.address) >> (size.bit_length() - 1)
            is_inside = indexes.view(np.uint64) < buffer.nbytes // size
            if is_inside.any():
                lanes = slice(None) if is_inside.all() else is_inside
                buffer.mark(indexes[lanes], size, use)
                parts.append(_Part(buffer.elements(dtype), indexes[lanes], lanes))
                if (is_found := is_found | is_inside).all():
                    return parts
        stray = int(pointers[np.argmin(is_found)])
        words = f"address {stray:#x}, which is in no tensor on this GPU"
        if ANYWHERE not in op.reaches and (given := list(self._candidates(op))):
            near = min(given, key=lambda each: abs(stray - each.address))
            words = (
                f"element {(stray - near.address) // size:,} of the storage of {near.name!r}, "
                f"which has {near.nbytes // size:,}"
            )
        verb = "reads" if use is Use.READ else "writes"
        raise Fault("an illegal memory access was encountered", f"it {verb} {words}")

    def _candidates(self, op: Op) -> Iterator[Buffer]:
        if ANYWHERE not in op.reaches and op.reaches <= self._arguments.keys():
            yield from dict.fromkeys(self._arguments[at] for at in op.reaches)
            return
        yield from dict.fromkeys(self._arguments.values())
        if not self._others:  # only a table of pointers needs this, so no allocation keeps a list
            known = {each.address for each in self._arguments.values()}
            self._others = [
                Buffer("", each, each.host.data_ptr(), each.nbytes)
                for each in gc.get_objects()
                if type(each) is Backing and hasattr(each, "host")
                if each.host.data_ptr() not in known
                if each.usage is not None and each.usage.index == self._device_index
            ]
        yield from self._others


def _turns(pointers: Array) -> list[Array]:
    """Split the lanes into groups, in each of which no address comes twice."""
    order = np.argsort(pointers, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(pointers[order], pointers[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])
