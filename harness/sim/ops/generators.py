"""Random numbers. As on CUDA, a generator's state is a seed and an offset, 16 bytes.

DTensor moves the offset to give each shard its own numbers. The stream is unrelated to the CPU's,
so a test that expects the two to agree fails here as it would on a GPU.
"""

import dataclasses
import functools
import os
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from harness import seeds
from harness._compat.dispatcher import CPU_KEYS, op_named, register
from harness._util.callers import where
from harness.sim.machine import machine
from harness.sim.machine.captures import Capture
from harness.sim.ops.schemas import Op

_STATE = struct.Struct("<Qq")
_NativeGenerator = torch.Generator
# The CPU's other random ops are built from these.
_DRAWING_OPS = """
    bernoulli_.Tensor bernoulli_.float cauchy_ exponential_ geometric_ log_normal_ multinomial
    normal_ normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor poisson random_
    random_.from random_.to randperm.generator_out uniform_
""".split()  # noqa: SIM905


class _Lent(threading.local):
    generator: Any = None  # for the ops that a device's op without a generator is built from


_lent = _Lent()


@dataclasses.dataclass(eq=False)
class _Position:
    """Where a generator is in its numbers. The graph-safe methods share one between generators."""

    seed: int = 67280421310721
    offset: int = 0


class SimGenerator(_NativeGenerator):
    """A CPU generator underneath, only so that torch's argument parsers accept it."""

    _device: torch.device
    _position: _Position

    @classmethod
    def on(cls, device: torch.device) -> "SimGenerator":
        generator = cls()
        generator._device, generator._position = device, _Position()
        _by_address[cast(Any, generator)._cdata] = generator
        return generator

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> "SimGenerator":
        self._position.seed, self._position.offset = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(6), "little")).initial_seed()

    def initial_seed(self) -> int:
        return self._position.seed

    def get_offset(self) -> int:
        return self._position.offset

    def set_offset(self, offset: int) -> "SimGenerator":
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._position.offset = offset
        return self

    def get_state(self) -> Tensor:
        state = bytearray(_STATE.pack(self._position.seed, self._position.offset))
        # The clone's storage can be resized and carries no mark of the buffer, like CUDA's.
        return torch.frombuffer(state, dtype=torch.uint8).clone()

    def set_state(self, state: Tensor) -> "SimGenerator":
        problem = "the RNG state of a simcuda device must be 16 bytes in a CPU tensor"
        if not (state.is_cpu and state.dtype is torch.uint8):
            raise TypeError(f"RNG state must be a torch.ByteTensor: {problem}")
        if state.numel() not in (8, _STATE.size):  # CUDA also takes a seed alone
            raise RuntimeError(f"RNG state is wrong size: {problem}")
        seed, offset = _STATE.unpack(bytes(state.flatten().tolist()).ljust(_STATE.size, b"\0"))
        self.set_offset(offset)._position.seed = seed
        return self

    def clone_state(self) -> "SimGenerator":
        return SimGenerator.on(self._device).set_state(self.get_state())

    def graphsafe_get_state(self) -> "SimGenerator":
        return SimGenerator.on(self._device).graphsafe_set_state(self)

    def graphsafe_set_state(self, other: _NativeGenerator) -> "SimGenerator":
        if not isinstance(other, SimGenerator):
            raise RuntimeError("Expected a 'cuda' device type for generator")
        self._position = other._position
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as a CUDA generator, so that a GPU can load it."""
        state = self.initial_seed(), self.get_offset(), self.get_state()
        return torch.Generator, (self._device,), state

    def __setstate__(self, state: tuple[int, int | None, Tensor]) -> None:
        self.set_state(state[2])

    def reduce_for_any_process(self) -> tuple[Any, ...]:
        """Pickle it for the harness's own messages, whose receiver may lack the device."""
        return _rebuild, (self._device, self.get_state())

    def advance(self) -> int:
        """The seed of the next op."""
        self._position.offset += 4  # CUDA's offsets are multiples of 4
        return seeds.derive(self._position.seed, self._position.offset)


# A kernel is handed a new Python object for the same C++ generator.
_by_address: weakref.WeakValueDictionary[int, SimGenerator] = weakref.WeakValueDictionary()


def _rebuild(device: torch.device, state: Tensor) -> SimGenerator:
    return SimGenerator.on(device).set_state(state)


@functools.cache
def default_generator(index: int) -> SimGenerator:
    return SimGenerator.on(torch.device("cuda", index))


def default_generators() -> tuple[SimGenerator, ...]:
    return tuple(map(default_generator, range(len(machine.driver.slots))))


def named_in(index: int | None, args: list[Any], kwargs: dict[str, Any]) -> SimGenerator:
    """Find the generator that a random op on that device draws from."""
    given = (
        each for each in (*args, kwargs.get("generator")) if isinstance(each, _NativeGenerator)
    )
    if (named := next(given, None)) is None:
        return default_generator(machine.index_of(index))
    if (generator := _by_address.get(cast(Any, named)._cdata)) is None:
        raise RuntimeError(
            f"Expected a 'cuda' device type for generator but found 'cpu'. Make it with "
            f"torch.Generator(device). Used at {where()}."
        )
    return generator


@dataclasses.dataclass
class _Span:
    """The numbers that a graph takes from one generator. Each replay takes the next as many."""

    seed: int
    start: int  # the offset at which the capture, or else the running replay, began
    length: int = 0


def join_capture(capture: Capture, generator: SimGenerator) -> _Span:
    position = generator._position
    span: _Span = capture.generators.setdefault(position, _Span(position.seed, position.offset))
    return span


def draw_at_replay(capture: Capture, generator: SimGenerator) -> Callable[[], int]:
    """Return what gives a captured op its seed. Two that drew at one offset get the same."""
    span, position = join_capture(capture, generator), generator._position
    if position.seed != span.seed:
        raise RuntimeError(
            "CUDAGeneratorImpl::set_current_seed can be called during stream capture only if new "
            f"seed is the same as the original seed. Seed before the capture. Drawn at {where()}."
        )
    generator.advance()
    span.length = max(span.length, distance := position.offset - span.start)
    return lambda: seeds.derive(span.seed, span.start + distance)


def end_capture(capture: Capture) -> None:
    for position, span in capture.generators.items():
        if position.seed == span.seed:
            span.length, position.offset = (
                max(span.length, position.offset - span.start),
                span.start,
            )


def begin_replay(capture: Capture) -> None:
    for position, span in capture.generators.items():
        span.seed, span.start = position.seed, position.offset
        position.offset += span.length


def run_seeded(
    op: Op, compute: Callable[..., Any], seed: int, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """Run a random op on the host with that seed. The CPU's generator may be in use meanwhile."""
    generator = _NativeGenerator().manual_seed(seed)
    if (at := _place_of_generator(op)) is not None and at < len(args):
        args = [*args[:at], generator, *args[at + 1 :]]
    elif at is not None:
        kwargs = kwargs | {"generator": generator}
    before, _lent.generator = _lent.generator, generator
    try:
        return compute(*args, **kwargs)
    finally:
        _lent.generator = before


@functools.cache
def _place_of_generator(op: Op) -> int | None:
    names = [each.name for each in op.overload._schema.arguments]
    return names.index("generator") if "generator" in names else None


class _GeneratorFactory(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        target = machine.resolve(torch.device(device))
        return SimGenerator.on(target) if target.type == "cuda" else _NativeGenerator(device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _NativeGenerator)


def _draw_on_cpu(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [
        each for each in (*args, kwargs.get("generator")) if isinstance(each, _NativeGenerator)
    ]
    if not given and _lent.generator is not None:
        kwargs["generator"] = _lent.generator
    for generator in given:
        if cast(Any, generator)._cdata in _by_address:
            raise RuntimeError(
                f"Expected a 'cpu' device type for generator but found 'cuda'. Pass the "
                f"generator's device to the op, or use a CPU generator. Used at {where()}."
            )
    return original.call_boxed(CPU_KEYS, *args, **kwargs)


def install() -> None:
    for name in _DRAWING_OPS:
        original = torch.library.get_kernel(op_named(f"aten::{name}"), "CPU")
        register(f"aten::{name}", "CPU", functools.partial(_draw_on_cpu, original))
    vars(torch)["Generator"] = _GeneratorFactory("Generator", (), {"__module__": "torch"})
