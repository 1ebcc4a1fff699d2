"""Launching a compiled kernel on a simulated stream, as Triton's own launcher would on CUDA's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import _allocation

from harness._compat.tensors import is_traceable_wrapper_subclass
from harness._util.callers import user_site, where
from harness.sim.kernels.triton import formats
from harness.sim.kernels.triton.accesses import Descriptor
from harness.sim.kernels.triton.work import Code, Pointer, Work
from harness.sim.machine import machine
from harness.sim.machine.activity import activity
from harness.sim.machine.captures import captures
from harness.sim.machine.clocks import Stream
from harness.sim.machine.pending import pending
from harness.sim.memory import pinning, storages
from harness.sim.ops import recording

_LARGEST_GRID = (2**31 - 1, 65535, 65535)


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
        work = Work(code, grid, index, user_site())
        blocks = _bind(work, self._flatten(code, args))
        if math.prod(grid) > 0:
            if not all(0 < size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
                raise RuntimeError(
                    f"Triton Error [CUDA]: invalid argument. The grid of {code.name} is {grid}, "
                    f"and CUDA's largest is {_LARGEST_GRID}. Launched at {where()}."
                )
            _launch(work, blocks, machine.devices[index].stream((handle or 0) & 0xFFFF))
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
            sizes, flags = [*value.shape, *value.strides], [value.padding == "nan"]
            flags += [False] * hasattr(value, "round_f32_to_tf32")  # which is new in Triton 3.7
            return [value, *sizes] if has_tma else [value.base, *sizes, *flags, *sizes]

        for (name, kind), value in zip(self._signature.items(), args, strict=True):
            yield from ((name, part) for part in parts_of(kind, value))


def _bind(work: Work, given: Iterator[tuple[str, Any]]) -> dict[int, Any]:
    """Give the work its arguments, and return the blocks of its pointers."""
    module, blocks = work.code.module, {}
    for at, ((name, value), kind) in enumerate(zip(given, module.parameters.types, strict=True)):
        if not (kind.is_pointer or kind.is_descriptor):
            work.arguments.append(formats.scalar(value, kind.element))
            continue
        tensor = value
        while hasattr(tensor, "base"):  # a descriptor, or what triton.reinterpret returns
            tensor = tensor.base
        number = tensor.data_ptr() if hasattr(tensor, "data_ptr") else tensor or 0
        argument = formats.scalar(number, "i64")
        if kind.is_descriptor:
            padding = math.nan if value.padding == "nan" else 0
            argument = Descriptor(argument, tuple(value.shape), tuple(value.strides), padding)
        work.arguments.append(argument)
        if not isinstance(tensor, Tensor):
            continue
        is_read, is_written = at in module.read, at in module.written
        is_used = is_read or is_written or module.reaches_anywhere
        if is_used or number:  # Triton asks CUDA about a dummy's address too
            _check_pointer(work, at, name, tensor)
        if is_used:
            blocks[at], host = _locate(tensor, is_written)
            work.pointers[at] = Pointer(name, host, is_read, is_written)
    return blocks


def _check_pointer(work: Work, at: int, name: str, tensor: Tensor) -> None:
    current = torch.device("cuda", work.device_index)
    if is_traceable_wrapper_subclass(tensor):
        problem = f"a {type(tensor).__name__}, which has no memory. Pass the tensor inside it"
    elif tensor.device != current and tensor.numel() and not (tensor.is_cpu and tensor.is_pinned()):
        advice = "Launch it under torch.cuda.device(...)" if tensor.is_cuda else "Move it there"
        problem = f"on {tensor.device}, and the current device is {current}. {advice}"
    else:
        return
    error = ValueError(
        f"Pointer argument (at {at}) cannot be accessed from Triton (cpu tensor?). In "
        f"{work.code.name}, {name!r} is {problem}. Launched at {where()}."
    )
    machine.observers.tell("faulted", error)
    raise error


def _locate(tensor: Tensor, is_written: bool) -> tuple[Any, Tensor]:
    """Return its block, and its host view."""
    if tensor.is_cpu and tensor.is_pinned():
        machine.observers.tell("copying", tensor, is_written)
        return pinning.block_of(tensor), tensor
    block, view = storages.backing_of(tensor.untyped_storage()), storages.view_of(tensor)
    return block, storages.view_on_host(tensor, block, view, is_written, keeps_shape=True)


def _launch(work: Work, blocks: dict[int, Any], stream: Stream) -> None:
    machine.raise_late_error()
    if work.code.module.reaches_anywhere and stream not in captures:
        machine.finish_awaited_work()
    reach = work.reach(blocks)
    if stream in captures or not pending.finish_soon(pending.before(reach)):
        launch = machine.launch(stream, work.code.name, work.possible_touches(blocks))
        recording.run_kernel(launch, reach, work.run)
    else:
        with activity.computing():
            touches = work.run(blocks)  # first, since only that shows which elements it touches
        if (launch := machine.launch(stream, work.code.name, touches)) is not None:
            machine.observers.tell("computed", launch)
    machine.raise_late_error()
