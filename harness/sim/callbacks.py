"""Where and when a future's callback runs.

NCCL's future runs its callbacks with the collective's device current. Here they run in one of
gloo's threads, which would be on device 0 like any new thread.

It also runs them at once, so the collectives that they launch have one order on all ranks. DDP's
hooks, such as PowerSGD's, depend on that. So in a hook, ``then`` first waits for its collective.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from harness._util import PACKAGE_ROOT
from harness._util.patching import wrap
from harness.sim import communicators, machine, works
from harness.sim.races import tracking


class _Hook(threading.local):
    is_running = False


_hook = _Hook()


def is_ours(callback: Callable[[Any], Any]) -> bool:
    """The harness's own callbacks only pass the value on."""
    code = getattr(callback, "__code__", None)
    return code is not None and code.co_filename.startswith(PACKAGE_ROOT)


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

    is_certain = future in works.futures_of_collectives
    if is_certain and _hook.is_running and not is_ours(callback):
        with contextlib.suppress(Exception), tracking.acting_as(None):  # the callback meets it
            future.wait()
    following = original(future, on_its_device)
    if is_certain and following is not None:
        works.futures_of_collectives.add(following)
    return following


def _register_hook(original: Any, model: DistributedDataParallel, state: Any, hook: Any) -> None:
    __tracebackhide__ = True

    @functools.wraps(hook)
    def in_order(state: Any, bucket: Any) -> Any:
        __tracebackhide__ = True
        before, _hook.is_running = _hook.is_running, True
        try:
            return hook(state, bucket)
        finally:
            _hook.is_running = before

    is_nccl = communicators.of(model.process_group) is not None
    original(model, state, in_order if is_nccl and callable(hook) else hook)


def install() -> None:
    wrap(DistributedDataParallel, "register_comm_hook")(_register_hook)
    for name in ("then", "add_done_callback"):
        wrap(torch._C.Future, name)(_attach)
