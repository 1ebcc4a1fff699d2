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

_STATE = struct.Struct("<Qq")
_NativeGenerator = torch.Generator
# The CPU's other random ops are built from these.
_DRAWING_OPS = """
    bernoulli_.Tensor bernoulli_.float cauchy_ exponential_ geometric_ log_normal_ multinomial
    normal_ normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor poisson random_
    random_.from random_.to randperm.generator_out uniform_
""".split()  # noqa: SIM905
_borrowing = threading.RLock()


@dataclasses.dataclass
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


def run_seeded(
    op: Callable[..., Any], index: int | None, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """Run a random op on the host with the device's numbers, and leave the CPU's untouched."""
    generator = kwargs.get("generator")
    if generator is not None:
        kwargs["generator"] = None
    for position, value in enumerate(args):
        if isinstance(value, _NativeGenerator):
            generator, args[position] = value, None
    if generator is None:
        generator = default_generator(machine.index_of(index))
    elif (generator := _by_address.get(generator._cdata)) is None:
        raise RuntimeError(
            f"Expected a 'cuda' device type for generator but found 'cpu'. Make it with "
            f"torch.Generator(device). Used at {where()}."
        )
    with _borrowing:
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(generator.advance())
        try:
            return op(*args, **kwargs)
        finally:
            torch.default_generator.set_state(state)


class _GeneratorFactory(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        target = machine.resolve(torch.device(device))
        return SimGenerator.on(target) if target.type == "cuda" else _NativeGenerator(device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _NativeGenerator)


def _refuse_on_cpu(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    for value in (*args, kwargs.get("generator")):
        if isinstance(value, _NativeGenerator) and cast(Any, value)._cdata in _by_address:
            raise RuntimeError(
                f"Expected a 'cpu' device type for generator but found 'cuda'. Pass the "
                f"generator's device to the op, or use a CPU generator. Used at {where()}."
            )
    return original.call_boxed(CPU_KEYS, *args, **kwargs)


def install() -> None:
    for name in _DRAWING_OPS:
        original = torch.library.get_kernel(op_named(f"aten::{name}"), "CPU")
        register(f"aten::{name}", "CPU", functools.partial(_refuse_on_cpu, original))
    vars(torch)["Generator"] = _GeneratorFactory("Generator", (), {"__module__": "torch"})
