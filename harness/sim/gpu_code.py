"""Stopping Triton kernels and builds of CUDA sources, before they look for a driver or nvcc."""

import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from harness._util.patching import wrap
from harness.sim import machine


class _ImportHook(importlib.abc.MetaPathFinder):
    """Patches a module once it is imported, since importing it ourselves would slow every rank."""

    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch
        self._is_searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True  # the search comes through here again, on its way to the others
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:

            @wrap(spec.loader, "exec_module")
            def load_and_patch(load: Callable[[ModuleType], None], module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self._patch(module)

        return spec


def _once_imported(name: str, patch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, patch))


def _guard_triton(runtime: Any) -> None:
    def run(original: Callable[..., Any], launched: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        kernel = launched
        while not isinstance(kernel, runtime.JITFunction) and hasattr(kernel, "fn"):
            kernel = kernel.fn  # through autotune and heuristics
        if not isinstance(kernel, runtime.JITFunction):  # Triton's interpreter runs this one
            return original(launched, *args, **kwargs)
        raise machine.refusal(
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
        __tracebackhide__ = True
        given = signature.bind(*args, **kwargs).arguments
        has_cuda_source = any(builder._is_cuda_file(os.fspath(each)) for each in given["sources"])
        if has_cuda_source or (given.get("with_cuda") and builder.CUDA_HOME is None):
            raise machine.refusal(
                f"The CUDA extension {given['name']!r}",
                "nvcc, and no GPU for its kernels",
                "Choose the library's implementation in plain torch",
            )
        return original(*args, **kwargs)


def install() -> None:
    _once_imported("triton.runtime", _guard_triton)
    _once_imported("torch.utils.cpp_extension", _guard_extensions)
