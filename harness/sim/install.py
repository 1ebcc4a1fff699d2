"""Putting the simulator's parts in place, and resetting them between tests."""

import importlib
import os
import sys
import warnings

from harness._compat import autograd
from harness.devices import DIVERTED
from harness.gpu_models import GpuModel
from harness.sim import checkpoints
from harness.sim.kernels.attention import rules as attention
from harness.sim.machine import machine
from harness.sim.machine.activity import activity
from harness.sim.machine.pending import pending
from harness.sim.memory import storages, usage
from harness.sim.memory.sharing import SharedGpus
from harness.sim.races import checker, findings
from harness.sim.torch_api import (
    graph_trees,
    graphs,
    identity,
    shapes_only,
    statistics,
    stream_history,
)
from harness.stand_ins import state

# The modules with an install(), by folder. The general kernels of ops come before all others.
_NAMES = {
    "ops": "registration generators host_ops recording",
    "memory": "pinning",
    "kernels": """
        attention batch_norm composites cuda_only cudnn_rules custom_ops gpu_code half_fft packages
    """,
    "nccl": "groups membership communicators works futures launcher profiling",
    "races": "threads locks pinned arrays exemptions",
    "torch_api": """
        placement storage_methods dlpack streams backward backward_pass autocast bindings
        statistics roles legacy_types comm refusals ipc identity graphs compiling graph_trees
    """,
}
_PARTS = [
    importlib.import_module(f"harness.sim.{folder}.{name}")
    for folder, names in _NAMES.items()
    for name in names.split()
]


def install(count: int) -> None:
    """Give this process that many GPUs. Importing this module has changed nothing."""
    machine.driver.place(range(count))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns about each kernel that is replaced
        identity.register_backend()
        for part in _PARTS:
            part.install()
    for name, module in tuple(sys.modules.items()):
        if name.startswith("harness.sim."):  # an error's traceback ends at the user's line
            vars(module)["__tracebackhide__"] = True
    autograd.hide_from(lambda: machine.acting_as(None))
    checker.configure(verify=True, allow_hazards=())


def choose_gpus(model: GpuModel, shared: SharedGpus | None) -> None:
    """Say which card the GPUs are, and with whom they are shared, before any is used."""
    machine.model = model
    attention.set_default_order()
    if shared is not None:
        usage.share(shared)
        activity.join(shared.common_memory())


def leave_out_values(routing: str) -> None:
    """Turn ``shapes_only`` on, for the rest of this process."""
    state.finish_work_on = storages.finish_work_on
    shapes_only.install(routing)
    checkpoints.install(os.environ[DIVERTED])


def end_all_work() -> None:
    """Count what a test has left queued or broken as ended, so that it spares the next."""
    machine.settle()
    machine.late_errors[:] = [each for each in machine.late_errors if each is findings.raise_due]
    for device in tuple(machine.devices.values()):
        device.suppose_earlier_work()


def reset(index: int) -> None:
    """Between tests: put this thread back on that device and the default streams."""
    graphs.abandon_captures()
    graph_trees.steps.reset()
    end_all_work()
    machine.here.thread.streams = {}
    machine.exchange_index(index)
    stream_history.reset()
    pending.settle()
    statistics.reset()
    storages.end_step()
    state.has_been_read = machine.has_unfused_code = False
