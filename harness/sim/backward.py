"""Autograd: one thread, CUDA's current device, and an exception that stays an exception."""

import contextlib
import functools
import threading
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim import machine, thread_locals, usage
from harness.sim.races import backward as streams_in_backward

_SIM = torch._C._autograd.DeviceType.PrivateUse1
_rescued = threading.local()


class DeviceGuard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        """The engine calls this in destructors, where a pending Python error would abort."""
        try:
            _complain_if_an_error_is_pending()
        except SystemError as complaint:
            _rescued.error = complaint.__cause__
        return _SIM


# CPython checks after calling any such object that no error is set, and raises if one is.
_complain_if_an_error_is_pending = object


def install() -> None:
    for owner in (torch.autograd, torch.autograd.graph):
        wrap(owner, "_engine_run_backward")(_run_backward)
    once_imported("torch.distributed.autograd", _keep_rpc_off_device_threads)


def _keep_rpc_off_device_threads(module: Any) -> None:
    """Its backward starts the engine from C++, which would then look for a thread of cuda:1."""
    if module.is_available():

        @wrap(module, "backward")
        def backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with torch.autograd.set_multithreading_enabled(False):
                return original(*args, **kwargs)


class _NodeDevices:
    """The device of each node in one backward pass, which is that of the gradients it receives.

    On CUDA a node and its hooks run in their device's own thread, where that device is current.
    A node on the CPU runs in the caller's thread.
    """

    def __init__(self) -> None:
        self._callers = machine.current_index()
        self._indexes: dict[Node, int] = {}
        self._running: Node | None = None

    def _note(self, node: Node | None, gradient: Any) -> None:
        if node is not None and _is_on_device(gradient):
            self._indexes[node] = gradient.device.index

    def _pass_on(self, edges: Any, gradients: Any, _: object) -> None:
        for (node, _), gradient in zip(edges, gradients, strict=False):
            self._note(node, gradient)

    def _changed(self) -> int | None:
        node = torch._C._current_autograd_node()
        if node is None or node is self._running:
            return None
        self._running = node
        return self._indexes.get(node, self._callers)

    def follow(self, roots: Any, gradients: Any, stack: contextlib.ExitStack) -> None:
        waiting: list[Node] = []
        for root, gradient in zip(roots, gradients, strict=False):
            if not isinstance(root, Tensor) or root.requires_grad:
                edge = get_gradient_edge(root) if isinstance(root, Tensor) else root
                self._note(edge.node, gradient)
                waiting.append(edge.node)
        seen: set[Node] = set()
        while waiting:
            if (node := waiting.pop()) not in seen and (edges := node.next_functions):
                seen.add(node)
                stack.enter_context(node.register_hook(functools.partial(self._pass_on, edges)))
                waiting += (each for each, _ in edges if each is not None)
        stack.enter_context(machine.following(self._changed))


def _is_on_device(gradient: object) -> bool:
    return isinstance(gradient, Tensor) and gradient.device.type == machine.TYPE


def _uses_other_devices() -> bool:
    current = machine.current_index()
    return any(each.allocated for at, each in tuple(usage.by_device.items()) if at != current)


def _run_backward(original: Any, roots: Any, gradients: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    with contextlib.ExitStack() as stack:
        if torch.autograd.is_multithreading_enabled() and any(map(_is_on_device, gradients)):
            stack.enter_context(thread_locals.as_on_autograds_thread())
        # The engine has a thread for each device, and believes that the simulator has only one.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(machine.using(-1))  # a hook's set_device is not the caller's
        if _uses_other_devices() and not torch.compiler.is_compiling():
            _NodeDevices().follow(roots, gradients, stack)
        if not torch.compiler.is_compiling():
            streams_in_backward.follow(roots, gradients, stack)
        try:
            return original(roots, gradients, *args, **kwargs)
        except SystemError:
            if (error := vars(_rescued).pop("error", None)) is None:
                raise
    raise error
