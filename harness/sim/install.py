"""Putting the simulator's parts in place, and resetting them between tests."""

import warnings

from harness._compat import autograd
from harness.sim.kernels import (
    attention,
    batch_norm,
    composites,
    cuda_only,
    cudnn_rules,
    custom_ops,
    gpu_code,
    half_fft,
)
from harness.sim.machine import machine
from harness.sim.memory import pinning
from harness.sim.nccl import (
    communicators,
    futures,
    groups,
    launcher,
    membership,
    profiling,
    works,
)
from harness.sim.ops import generators, registration
from harness.sim.races import arrays, checker, exemptions, findings, locks, pinned, threads
from harness.sim.torch_api import (
    autocast,
    backward,
    backward_pass,
    bindings,
    comm,
    compiling,
    dlpack,
    identity,
    ipc,
    legacy_types,
    naming,
    placement,
    refusals,
    statistics,
    storage_methods,
    stream_history,
    streams,
)

# The first two must come first: the rest need the name, and register kernels over the general ones.
_PARTS = (
    *(naming, registration, pinning, generators),
    *(attention, batch_norm, composites, cuda_only, cudnn_rules, custom_ops, gpu_code, half_fft),
    *(placement, storage_methods, dlpack, streams, backward, backward_pass, autocast),
    *(bindings, legacy_types, comm, refusals, ipc, identity),
    *(groups, membership, communicators, works, futures, launcher, profiling),
    *(threads, locks, pinned, arrays, exemptions, compiling),
)


def install(count: int) -> None:
    """Give this process that many GPUs. Importing this module has changed nothing."""
    machine.driver.slots = range(count)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns about each kernel that is replaced
        for part in _PARTS:
            part.install()
    autograd.hide_from(lambda: machine.acting_as(None))
    checker.configure(verify=True, allow_hazards=())


def end_all_work() -> None:
    """Count what a test has left queued or broken as ended, so that it spares the next."""
    machine.settle()
    machine.late_errors[:] = [each for each in machine.late_errors if each is findings.raise_due]
    for device in tuple(machine.devices.values()):
        device.suppose_earlier_work()


def reset(index: int) -> None:
    """Between tests: put this thread back on that device and the default streams."""
    end_all_work()
    machine.here.thread.streams = {}
    machine.exchange_index(index)
    stream_history.reset()
    futures.unfinished.clear()
    statistics.lift_limits()
