"""Registering the simulator with torch, as the backend for one more type of device."""

import torch
from torch.utils import backend_registration

from harness.errors import HarnessError
from harness.sim.torch_api import backward


def install() -> None:
    """Register the backend by hand. torch's own function would add a second ``torch.cuda``."""
    take_the_name_cuda()
    torch._C._acc.register_python_privateuseone_hook(backend_registration._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(backward.DeviceGuard())


def take_the_name_cuda() -> None:
    """Make "cuda" mean torch's spare type of device, in Python and in C++.

    This is a loophole. torch refuses the names of its own types only in lower case, then lowers
    the name that it got, and looks for the spare type's name first when it parses a device.
    """
    real = torch.device("cuda")
    try:
        torch._C._rename_privateuse1_backend("CUDA")
    except RuntimeError as error:
        raise _cannot_rename(str(error).partition("\n")[0]) from None
    if torch.device("cuda") == real or torch._C._get_privateuse1_backend_name() != "cuda":
        raise _cannot_rename("'cuda' still means a real GPU after the renaming")


def _cannot_rename(reason: str) -> HarnessError:
    return HarnessError(
        f"simcuda cannot start: torch {torch.__version__} did not let the simulator take the name "
        f"'cuda' ({reason}). Either this torch forbids it, or an imported package has registered a "
        "device of its own. Install a torch from 2.11 to 2.16, or leave that package out."
    )
