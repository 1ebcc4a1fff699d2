"""Telling torch that it has CUDA, and that the simulator's tensors are on it."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
import torch.utils.flop_counter  # imported later, it would ask for Triton because of the version
from torch import Tensor
from torch.utils import backend_registration

from harness.errors import HarnessError
from harness.sim.machine import limits, machine
from harness.sim.memory import usage
from harness.sim.ops import generators
from harness.sim.torch_api import backward

_CUDA_VERSION = "12.8"  # for a build of torch that has none


def register_backend() -> None:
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


def _no_array_interface(tensor: Tensor) -> NoReturn:
    # An AttributeError, since libraries ask with hasattr. They would hand the address to a driver.
    raise AttributeError(
        "a simcuda tensor has no __cuda_array_interface__, because its memory is not on a GPU. "
        f"Pass tensor.cpu(), or {limits.elsewhere()}."
    )


def start_at_first_use(find_slots: Callable[[], Sequence[int]], seed: Callable[[int], int]) -> None:
    """Undo the start that ``install`` made, and leave it to torch's own lazy initialisation.

    ``seed`` gives the first seed of the generator of the device in a slot.
    """

    def initialise() -> None:
        if not machine.driver.start():
            raise RuntimeError("No CUDA GPUs are available")
        machine.driver.awaits_init = False
        for index, generator in enumerate(defaults := generators.default_generators()):
            generator.manual_seed(seed(machine.slot_of(index)))
        vars(torch.cuda)["default_generators"] = defaults

    machine.driver.start_at_first_use(find_slots)
    vars(torch._C)["_cuda_init"] = initialise
    vars(torch.cuda).update(
        _initialized=False,
        _cached_device_count=None,
        _device_count_nvml=lambda: len(find_slots()),  # which reads the variable each time
        _queued_calls=[],  # without torch's checks of its build against the GPUs
    )


def _has_context(index: int) -> bool:
    return index in usage.by_device and usage.by_device[index].has_context


def install() -> None:
    vars(torch._C).update(
        _has_cuda=True,
        _cuda_getDeviceCount=machine.driver.start,
        _cuda_getArchFlags=lambda: "sm_{}{}".format(*machine.model.capability),
        _cuda_hasPrimaryContext=_has_context,
        _cuda_isInBadFork=lambda: machine.driver.is_forked,
    )
    vars(torch.cuda).update(
        _initialized=True,
        _cached_device_count=len(machine.driver.slots),
        _is_in_bad_fork=lambda: machine.driver.is_forked,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],  # autocast asks for it
    )
    vars(torch.version).update(cuda=torch.version.cuda or _CUDA_VERSION, hip=None)
    Tensor.is_cuda = property(lambda tensor: tensor.device.type == "cuda")  # type: ignore[assignment]
    Tensor.__cuda_array_interface__ = property(_no_array_interface)  # type: ignore[assignment,method-assign]
    # Or recurrent layers would hand their weights to cuDNN, or warn that this build has none.
    vars(torch.backends.cudnn)["is_acceptable"] = lambda tensor: False
