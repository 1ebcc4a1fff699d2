"""Stopping Triton kernels and builds of CUDA sources, before they look for a driver or nvcc."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim.machine import limits


def _guard_triton(runtime: Any) -> None:
    def run(original: Callable[..., Any], launched: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernel = launched
        while not isinstance(kernel, runtime.JITFunction) and hasattr(kernel, "fn"):
            kernel = kernel.fn  # through autotune and heuristics
        if not isinstance(kernel, runtime.JITFunction):  # Triton's interpreter runs this one
            return original(launched, *args, **kwargs)
        raise limits.refusal(
            f"The Triton kernel {kernel.__name__}",
            "GPU to compile it for",
            "Set TRITON_INTERPRET=1 before pytest starts, so that Triton runs it on the CPU. Or "
            "launch it in a custom op that changes no argument and also has a CPU kernel",
        )

    for launcher in (runtime.JITFunction, runtime.Autotuner):
        wrap(launcher, "run")(run)


def _guard_extensions(builder: Any) -> None:
    signature = inspect.signature(builder._jit_compile)

    @wrap(builder, "_jit_compile")  # under both load and load_inline
    def build(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        has_cuda_source = any(builder._is_cuda_file(os.fspath(each)) for each in given["sources"])
        if has_cuda_source or (given.get("with_cuda") and builder.CUDA_HOME is None):
            raise limits.refusal(
                f"The CUDA extension {given['name']!r}",
                "nvcc, and no GPU for its kernels",
                "Choose the library's implementation in plain torch",
            )
        return original(*args, **kwargs)


def install() -> None:
    once_imported("triton.runtime", _guard_triton)
    once_imported("torch.utils.cpp_extension", _guard_extensions)
