"""What a rank does for the driver's own kinds of task."""

import contextlib

import torch
import torch.distributed as dist

from harness import protocol
from harness._compat import groups as torch_groups
from harness.errors import HarnessError
from harness.rank import debugger, preparation
from harness.rank.bodies import run_body
from harness.rank.runtime import Runtime, performer
from harness.wire.parcels import Parcel, pack


@performer.register
def _start(task: protocol.Start, runtime: Runtime) -> int:
    preparation.raise_if_failed()
    runtime.start(task)
    debugger.install(runtime)
    return runtime.hang_up_thread


@performer.register
def _call_function(task: protocol.CallFunction, runtime: Runtime) -> Parcel:
    label = task.function.label

    def call_and_pack() -> Parcel:  # a function, so that its references are gone afterwards
        with runtime.link.untimed_imports():
            fn = task.function.open()
            args, kwargs = task.arguments.open()
        runtime.begin_test(task.seed, task.options)
        with runtime.on_the_device(label):
            result = run_body(label, fn, runtime.world, *args, **kwargs)
        return pack(result, f"the result of {label}", "Return plain data or tensors.")

    packed = call_and_pack()
    runtime.end_test()
    runtime.check_for_leaks()
    return packed


@performer.register
def _post_mortem(task: protocol.PostMortem, runtime: Runtime) -> bool:
    return debugger.post_mortem(runtime, task.rank)


@performer.register
def _check_device(task: protocol.CheckDevice, runtime: Runtime) -> None:
    runtime.synchronize()  # a kernel's error stays with its process, and is raised again here
    if torch_groups.has_open_batch():
        raise HarnessError("a batch of collectives was left open")
    for group in torch_groups.alive():
        if (error := _error_of(group, runtime.world.device)) != "SUCCESS":
            raise HarnessError(f"the communicator of group {group.group_name} has a {error}")


def _error_of(group: dist.ProcessGroup, device: torch.device) -> str:
    with contextlib.suppress(AttributeError, RuntimeError):  # only NCCL keeps one to ask for
        return str(torch_groups.backend_for(group, device).get_error().name)
    return "SUCCESS"
