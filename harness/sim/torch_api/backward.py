"""Run backward on the calling thread, and keep Python errors in it from aborting the process."""

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor

from harness._util import thread_locals
from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim.machine import machine
from harness.sim.torch_api import backward_pass, roles

_SIM = torch._C._autograd.DeviceType.PrivateUse1
_rescued = threading.local()


class DeviceGuard(torch._C._acc.DeviceGuard):
    @staticmethod
    def type_() -> Any:
        """Set a pending Python error aside, which would abort the destructor that calls this."""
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
    """Keep RPC's backward on one thread, or the engine would look for that of cuda:1."""
    if module.is_available():

        @wrap(module, "backward")
        def backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            with torch.autograd.set_multithreading_enabled(False):
                return original(*args, **kwargs)


def _is_on_device(gradient: object) -> bool:
    return isinstance(gradient, Tensor) and gradient.device.type == "cuda"


def _run_backward(original: Any, roots: Any, gradients: Any, /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        if torch.autograd.is_multithreading_enabled() and any(map(_is_on_device, gradients)):
            stack.enter_context(thread_locals.AsOnAutogradsThread())
        # The engine has a thread for each device, and believes that the simulator has only one.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # A hook's set_device is not the caller's.
        stack.callback(setattr, machine.here.thread, "index", machine.current_index())
        if not torch.compiler.is_compiling():
            stack.callback(roles.survey_if_grown)
            backward_pass.follow(roots, gradients, stack)
        try:
            return original(roots, gradients, *args, **kwargs)
        except SystemError:
            if (error := vars(_rescued).pop("error", None)) is None:
                raise
    raise error
