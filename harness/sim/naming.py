"""Registering the simulator with torch, as the backend for one more type of device."""

import torch
from torch.utils import backend_registration

from harness.sim import backward, machine, module


def as_sim() -> None:
    backend_registration._setup_privateuseone_for_python_backend(
        machine.TYPE, module, device_guard=backward.DeviceGuard()
    )


def as_cuda() -> None:
    """torch refuses its own names in their own case only, and then lowers the name that it got."""
    torch._C._rename_privateuse1_backend(machine.TYPE.upper())
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(backward.DeviceGuard())
    vars(torch.cuda).update(
        _initialized=True,
        _is_in_bad_fork=module._is_in_bad_fork,
        get_amp_supported_dtype=module.get_amp_supported_dtype,
    )
