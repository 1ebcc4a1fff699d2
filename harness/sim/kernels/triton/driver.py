"""Triton's driver for the simulated GPUs. This module is imported only once Triton is."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import triton
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel

from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.gpu_models import KIB
from harness.sim.kernels.triton.launcher import Launcher
from harness.sim.kernels.triton.work import Code
from harness.sim.machine import limits, machine

_REGISTER_COUNT = re.compile(rb"\x04\x2f\x08\x00....(.)\x00\x00\x00", re.DOTALL)  # in a cubin


class _Utils:
    """What Triton asks CUDA's own driver."""

    def get_device_properties(self, device: int) -> dict[str, int]:
        model = machine.model
        return {
            "max_shared_mem": model.shared_kib[0] * KIB,
            "max_num_regs": 65536,
            "multiprocessor_count": model.processors,
            "warpSize": 32,
            "sm_clock_rate": model.clock_mhz * 1000,
            "mem_clock_rate": model.memory_clock_mhz * 1000,
            "mem_bus_width": model.bus_bits,
        }

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """Return a module and a function, its registers and spills, and its most threads."""
        registers = max((ord(each) for each in _REGISTER_COUNT.findall(cubin)), default=32)
        return name, Code(name), registers, 0, 1024

    def unload_module(self, module: str) -> None:
        """Do nothing, since nothing was loaded."""


class Driver(CudaDriver):  # type: ignore[misc]
    """NVIDIA's driver, without the parts that it builds against libcuda."""

    utils, launcher_cls = _Utils(), Launcher
    __init__ = GPUDriver.__init__

    @staticmethod
    def is_active() -> bool:
        return bool(machine.driver.start())


class _FirstThatFits:
    """Stands for the benchmark of one autotuning, so that all ranks and all runs choose alike.

    It does run that config, so a kernel that lacks ``restore_value`` goes wrong as on a GPU.
    """

    _has_chosen = False

    def __call__(self, launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        if self._has_chosen:
            return [math.inf] * len(quantiles)
        launch()
        self._has_chosen = True
        return [1.0] * len(quantiles)


def _start_tuning(original: Callable[..., Any], tuner: Any, /, *args: Any) -> Any:
    tuner.do_bench = _FirstThatFits()
    tuner.cache_results = False  # a real GPU must never find this choice on the disk
    return original(tuner, *args)


def _load(original: Callable[..., None], kernel: Any) -> None:
    original(kernel)
    kernel.function.stages = kernel.asm


def _warn_of_interpreter(interpreter: Any) -> None:
    @wrap(interpreter.InterpretedFunction, "run")
    def run(original: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        limits.warn_unchecked(
            f"the Triton kernel {kernel.__name__}",
            "TRITON_INTERPRET hands it to Triton's interpreter, which is wrong in bfloat16 and "
            "counts every argument as written. Unset it, and the simulator runs the kernel",
        )
        return original(kernel, *args, **kwargs)


def install() -> None:
    backends = triton.backends.backends
    backends["nvidia"] = dataclasses.replace(backends["nvidia"], driver=Driver)
    triton.runtime.driver.__init__()  # which forgets a driver that it has made before
    wrap(CompiledKernel, "_init_handles")(_load)
    wrap(triton.runtime.Autotuner, "prune_configs")(_start_tuning)
    once_imported("triton.runtime.interpreter", _warn_of_interpreter)
