"""Launching a copy between the host and a device, or between two devices, as CUDA does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._util.callers import where
from harness._util.regions import is_dense
from harness.sim.machine import machine
from harness.sim.machine.captures import captures
from harness.sim.machine.clocks import Event, Launch
from harness.sim.memory import pinning, storages
from harness.sim.ops.call import Call


def crosses_devices(call: Call) -> bool:
    source = _source(call)
    return isinstance(source, Tensor) and source.device != call.device


def run(call: Call, execute: Callable[[Call], Any]) -> Any:
    call.launch, on_host, source = _launch(call), _on_host(call), _source(call)
    with machine.acting_as(None):  # it is the GPU that uses pinned memory here, and not the host
        result = execute(call)
    result = call.wrap(result)
    is_with_host = call.launch is not None and (source.is_cpu or result.is_cpu)
    if (
        is_with_host
        and not _is_captured(call.launch)
        and _is_non_blocking(call)
        and _is_direct(call, on_host)
    ):
        on_host = pinning.label(result) if on_host is None else on_host
        if on_host.layout is torch.strided:
            machine.observers.tell("copied", call.launch, on_host, not source.is_cpu)
    return result


def _launch(call: Call) -> Launch | None:
    source, name = _source(call), call.op.short
    assert call.device is not None
    if {source.device.type, call.device.type} - {"cpu", "cuda"} or not call.args[0].numel():
        return None
    if call.index is not None and not source.is_cpu:
        return _between_devices(call, source.device.index, call.index)
    is_upload, on_host = source.is_cpu, _on_host(call)
    stream = machine.current_stream(source.device.index if call.index is None else call.index)
    is_direct = _is_direct(call, on_host)
    if stream in captures and not is_direct:
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
            "tensor is pinned. Pin it and copy with non_blocking=True, or make the tensor before "
            f"the capture. It is not permitted when a stream is capturing. Called at {where()}."
        )
    if not _is_non_blocking(call):
        machine.announce_sync(f"copy to the {'GPU' if is_upload else 'CPU'}")
    if on_host is not None and on_host.is_pinned() and stream not in captures:
        machine.observers.tell("copying", on_host, not is_upload)
    if on_host is not None and is_direct:
        call.touches.append((pinning.block_of(on_host), storages.view_of(on_host), not is_upload))
    elif is_upload:
        machine.observers.tell("host_used", name, source, False)
    launched = machine.launch(stream, name, call.touches)
    if not _is_non_blocking(call):
        machine.wait_on_host(machine.record(stream))
    elif not (is_direct or is_upload):  # CUDA may not block here, so this proves no hang
        machine.wait_on_host(Event(stream.clock()))
    if not (is_direct or is_upload):
        machine.observers.tell("host_used", name, on_host, True)
    machine.raise_late_error()
    return launched


def _between_devices(call: Call, source: int, target: int) -> Launch | None:
    """Launch a copy on the source's stream, between two waits with the target's."""
    sender, receiver = machine.current_stream(source), machine.current_stream(target)
    machine.wait(sender, machine.record(receiver))
    machine.launch(sender, call.op.short, call.touches)
    machine.wait(receiver, machine.record(sender))
    machine.raise_late_error()
    return machine.launch(receiver, call.op.short, ())


def _is_captured(launch: Launch | None) -> bool:
    return launch is not None and launch.stream in captures


def _source(call: Call) -> Any:
    return call.args[call.op.copies_from or 0]


def _on_host(call: Call) -> Tensor | None:
    """The copy's CPU tensor. None if that is its result, which is yet to be made."""
    return next((each for each in call.args[:2] if isinstance(each, Tensor) and each.is_cpu), None)


def _is_non_blocking(call: Call) -> bool:
    return bool(call.kwargs.get("non_blocking") or any(call.args[2:]))


def _is_direct(call: Call, on_host: Tensor | None) -> bool:
    """Whether the GPU uses that memory itself. If not, the host copies it during the call."""
    if on_host is None:
        return True
    if on_host.layout is not torch.strided or not on_host.is_pinned():
        return False
    first, source = call.args[0], _source(call)
    if source is on_host and first.numel() != source.numel():  # the host expands it
        return False
    return on_host.is_contiguous() or (first.stride() == source.stride() and is_dense(on_host))
