"""A simulated accelerator: plain tensors on ``sim:<index>``, with values computed on the CPU.

Installing it makes sim the process's accelerator for good, so only sim ranks do. This package is
where the harness leans on torch's private APIs most; tests/sim fails plainly when one moves.
"""

import warnings
from types import ModuleType
from typing import Any


def install(index: int, count: int) -> ModuleType:
    """Give this process ``count`` sim devices, with ``index`` current. Returns ``torch.sim``."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from harness.sim import backward, machine, module, parts

    machine.set_up(index, count)
    _setup_privateuseone_for_python_backend("sim", module, device_guard=backward.DeviceGuard())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns about each kernel that is replaced
        for part in parts.PARTS:
            part.install()
    return module


def collective_launcher() -> Any:
    from harness.sim import distributed

    return distributed.launch
