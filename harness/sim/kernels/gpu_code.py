"""Giving Triton our driver, and stopping builds of CUDA sources before they look for nvcc."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim.machine import limits


def _drive_triton(_: Any) -> None:
    from harness.sim.kernels.triton import driver

    driver.install()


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
    once_imported("triton", _drive_triton)
    once_imported("torch.utils.cpp_extension", _guard_extensions)
