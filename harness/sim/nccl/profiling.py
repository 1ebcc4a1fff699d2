"""torch's profiler on simcuda. It records the host's side, with NCCL's names for collectives."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.futures import Future

from harness._util.patching import wrap
from harness.sim.nccl.operations import Operation

# By c10d op, where ProcessGroupNCCL's title is not the op's own name.
_TITLES = {
    "allreduce_": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "_all_gather_base",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "barrier": "all_reduce_barrier",
}
_ARROWS = {"send": "->", "recv_": "<-"}

is_on = torch._C._autograd._profiler_enabled


@contextlib.contextmanager
def as_nccl(call: Operation) -> Iterator[None]:
    """Record NCCL's event around the launch, so its length is the host's time alone."""
    title = f"nccl:{_TITLES.get(call.name, call.name.removesuffix('_'))}"
    if arrow := _ARROWS.get(call.name):
        title += f" {call.group.rank()}{arrow}{call.peer}"
    record = torch.autograd._record_function_with_args_enter(title, *call.inputs)
    launched = Future[Any]()
    torch.autograd._enable_record_function(False)
    try:
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, launched)
        yield
    finally:
        torch.autograd._enable_record_function(True)
        # The profiler calls an event asynchronous if it ends in another thread.
        ender = threading.Thread(target=launched.set_result, args=(None,))
        ender.start()
        ender.join()


def _record_only_the_host(original: Any, profile: Any, /, *args: Any, **kwargs: Any) -> None:
    """Profile only the host. torch would ask for a CUDA event at each op, and log the failure."""
    original(profile, *args, **kwargs | {"use_cpu": True})
    profile.profiler_kind = torch.autograd.ProfilerState.KINETO
    profile.kineto_activities = {torch.autograd.ProfilerActivity.CPU}


def install() -> None:
    wrap(torch.autograd.profiler.profile, "__init__")(_record_only_the_host)
