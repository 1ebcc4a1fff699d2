"""Autograd on sim: one thread, and an exception in backward that stays an exception."""

import threading
from typing import Any

import torch

from harness._util.patching import wrap
from harness.sim import machine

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


def _index_of_roots(roots: Any) -> int:
    devices = (root.device for root in roots if isinstance(root, torch.Tensor))
    return next((device.index for device in devices if device.type == machine.TYPE), -1)


def _run_backward(original: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    # The engine has a thread for each device, and believes that sim has only one.
    with torch.autograd.set_multithreading_enabled(False), machine.using(_index_of_roots(roots)):
        try:
            return original(roots, *args, **kwargs)
        except SystemError:
            if (error := vars(_rescued).pop("error", None)) is None:
                raise
    raise error
