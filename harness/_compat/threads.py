"""Carrying a dispatch mode into other threads. torch keeps one stack of modes for each."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_start = threading.Thread.start
_makers: list[Callable[[], TorchDispatchMode]] = []


@contextlib.contextmanager
def mode_in_new_threads(make: Callable[[], TorchDispatchMode]) -> Iterator[None]:
    """Each thread that starts during the block calls ``make``, and runs under that mode."""
    global _start
    if not _makers:
        _start = threading.Thread.start
        threading.Thread.start = _start_under_modes  # type: ignore[method-assign,assignment]
    _makers.append(make)
    try:
        yield
    finally:
        _makers.remove(make)
        if not _makers:
            threading.Thread.start = _start  # type: ignore[method-assign]


def _start_under_modes(thread: threading.Thread) -> None:
    run, makers = thread.run, tuple(_makers)

    def run_under_modes() -> None:
        vars(thread).pop("run", None)  # or the thread would keep itself alive
        # Not with a ``with``, which also saves and restores flags that all threads share.
        for make in makers:
            torch._C._push_on_torch_dispatch_stack(make())
        try:
            run()
        finally:
            for _ in makers:
                torch._C._pop_torch_dispatch_stack(None)

    vars(thread)["run"] = run_under_modes
    _start(thread)
