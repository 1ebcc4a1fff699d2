"""The current device in a future's callback.

NCCL's future runs its callbacks with the collective's device current. Here they run in one of
gloo's threads, which would be on device 0 like any new thread.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness._util.patching import wrap
from harness.sim import machine


def _index_of_result(future: Any) -> int | None:
    with contextlib.suppress(Exception):  # the callback will meet the future's error itself
        for value in tree_leaves(future.value()):
            if isinstance(value, Tensor) and value.device.type == machine.TYPE:
                return value.device.index
    return None


def _attach(original: Any, future: Any, callback: Callable[[Any], Any]) -> Any:
    attached_on = machine.current_index()

    def on_its_device(done: Any) -> Any:
        __tracebackhide__ = True
        if machine.is_forked:
            return callback(done)
        index = _index_of_result(done)
        with machine.using(attached_on if index is None else index):
            return callback(done)

    return original(future, on_its_device)


def install() -> None:
    for name in ("then", "add_done_callback"):
        wrap(torch._C.Future, name)(_attach)
