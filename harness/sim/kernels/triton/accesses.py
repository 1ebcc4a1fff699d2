"""The IR's loads, stores and atomics, through pointers and through tensor descriptors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from harness.sim.kernels.triton import formats
from harness.sim.kernels.triton.arithmetic import ELEMENTWISE
from harness.sim.kernels.triton.buffers import Fault, Memory
from harness.sim.kernels.triton.formats import Array, decode, encode, stored_as
from harness.sim.kernels.triton.ir import Op

_ATOMICS = {
    "add": "addi",
    "fadd": "addf",
    "and": "andi",
    "or": "ori",
    "xor": "xori",
    "max": "maxsi",
    "min": "minsi",
    "umax": "maxui",
    "umin": "minui",
}


class Descriptor(NamedTuple):
    """A tensor as the TMA unit knows it. What lies outside its shape is padding."""

    address: Array
    shape: Sequence[Array]
    strides: Sequence[Array]
    padding: float


def _chosen(mask: Array, *arrays: Array) -> list[Array]:
    """Flatten them, without the lanes that are masked out."""
    is_whole = mask is None or mask.all()
    return [each.reshape(-1) if is_whole else np.asarray(each)[mask] for each in arrays]


def _placed(values: Array, like: Array, mask: Array, other: Array = 0) -> Array:
    if values.size == like.size:
        return values.reshape(like.shape)[()]
    placed = np.full(like.shape, other, values.dtype)
    placed[mask] = values
    return placed[()]


def _load(memory: Memory, op: Op, pointers: Array, mask: Array = None, other: Array = 0) -> Array:
    element = op.types[0].element
    bits = memory.load(op, stored_as(element), *_chosen(mask, pointers))
    return _placed(decode(bits, element), pointers, mask, other)


def _store(memory: Memory, op: Op, pointers: Array, values: Array, mask: Array = None) -> None:
    memory.store(op, *_chosen(mask, pointers, encode(values, op.types[0].element)))


def _update(memory: Memory, op: Op, pointers: Array, values: Array, mask: Array = None) -> Array:
    element, kind = op.types[0].element, op.find(r"^ (\w+)")
    if element.startswith("u") and kind in ("min", "max"):  # only a descriptor's type has a sign
        kind = f"u{kind}"

    def change(old: Array, given: Array) -> Array:
        if kind == "exch":
            return given
        new = ELEMENTWISE[_ATOMICS[kind]](decode(old, element), decode(given, element))
        return encode(formats.convert(new, element), element)

    addresses, bits = _chosen(mask, pointers, encode(values, element))
    return _placed(decode(memory.update(op, addresses, change, bits), element), pointers, mask)


def _compare_and_swap(memory: Memory, op: Op, pointers: Array, *operands: Array) -> Array:
    def change(old: Array, expected: Array, new: Array) -> Array:
        return np.where(formats.unsigned(old) == formats.unsigned(expected), new, old)

    element = op.types[0].element
    addresses, *bits = _chosen(None, pointers, *(encode(each, element) for each in operands))
    return _placed(decode(memory.update(op, addresses, change, *bits), element), pointers, None)


def _describe(memory: Memory, op: Op, address: Array, *sizes: Array) -> Descriptor:
    shape, strides = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    size = stored_as(op.types[0].element).itemsize
    if address % 16 or any(each * size % 16 for each in strides[:-1]):
        raise Fault("misaligned address", "a descriptor's base and rows must align to 16 bytes")
    return Descriptor(address, shape, strides, np.nan if op.number("padding") == 2 else 0)


def _block_of(op: Op, descriptor: Descriptor, corner: Sequence[Array]) -> tuple[Array, Array]:
    """Return the addresses of a block, and its mask. To gather, the corner has a list of rows."""
    sizes, size = op.types[0].shape, stored_as(op.types[0].element).itemsize
    pointers, mask = descriptor.address, True
    ranges = [at if at.ndim else at + np.arange(n) for at, n in zip(corner, sizes, strict=True)]
    for at, end, stride in zip(np.ix_(*ranges), descriptor.shape, descriptor.strides, strict=True):
        pointers = pointers + at.astype(np.int64) * (int(stride) * size)
        mask = mask & (at >= 0) & (at < end)
    shape = op.types[-1].shape  # which may lack dimensions of size 1
    return pointers.reshape(shape), np.reshape(mask, shape)


def _load_block(memory: Memory, op: Op, descriptor: Descriptor, *corner: Array) -> Array:
    return _load(memory, op, *_block_of(op, descriptor, corner), descriptor.padding)


def _write_block(memory: Memory, op: Op, descriptor: Descriptor, *operands: Array) -> None:
    pointers, mask = _block_of(op, descriptor, operands[:-1])
    write = _update if op.name == "tt.descriptor_reduce" else _store
    write(memory, op, pointers, operands[-1], mask)


OPS: dict[str, Callable[..., Array]] = {
    "tt.load": _load,
    "tt.store": _store,
    "tt.atomic_rmw": _update,
    "tt.atomic_cas": _compare_and_swap,
    "tt.make_tensor_descriptor": _describe,
    **dict.fromkeys(("tt.descriptor_load", "tt.descriptor_gather"), _load_block),
    **{f"tt.descriptor_{name}": _write_block for name in ("store", "scatter", "reduce")},
}
