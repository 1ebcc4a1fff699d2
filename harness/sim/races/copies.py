"""Copies between the host and a device, or between two devices, as CUDA's ``copy_`` makes them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from harness._util import callers
from harness.sim import memory, nccl_rules
from harness.sim.races import arrays, frees, landing, pinned, tracking
from harness.sim.races.clocks import Host, Op, Timeline


def prepare(tensors: Iterable[object]) -> None:
    """Call it with a copy's arguments before its bytes move."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.is_cpu and tensor.is_pinned():
            pinned.watch(tensor)  # memory that cudaHostRegister has pinned gets known only here
            landing.land_in(tensor)


def judge(name: str, source: Tensor, target: Tensor, non_blocking: bool, is_new: bool) -> None:
    """``is_new`` says that the copy has also allocated its target."""
    __tracebackhide__ = True
    if (host := tracking.current_host()) is None or not target.numel():
        return
    if source.is_cpu:
        op = _upload(host, name, source, target, non_blocking, is_new)
    elif target.is_cpu:
        op = _download(host, name, source, target, non_blocking)
    else:
        op = _between_devices(host, name, source, target, is_new)
    if is_new and not target.is_cpu:
        for owner, _, _ in memory.touches_of(target, True):
            owner.buffer = frees.allocate(op, True, owner.nbytes)
    tracking.raise_due()


def _upload(
    host: Host, name: str, source: Tensor, target: Tensor, non_blocking: bool, is_new: bool
) -> Op:
    __tracebackhide__ = True
    touches = [] if is_new else memory.touches_of(target, True)
    # The host expands a source that broadcasts. Another dtype is left to the GPU.
    if is_direct := _is_direct(source, target) and source.numel() == target.numel():
        touches.append((pinned.owner_of(source), memory.view_of(source), False))
    else:
        pinned.access(name, source, False)
    op = tracking.launch_on(_stream_of(target), host, name, touches)
    if not non_blocking:
        tracking.wait_on_host(op.end())
    elif is_direct:
        arrays.note_upload(pinned.owner_of(source), source, op)
    return op


def _download(host: Host, name: str, source: Tensor, target: Tensor, non_blocking: bool) -> Op:
    __tracebackhide__ = True
    touches = memory.touches_of(source, False)
    if is_direct := _is_direct(target, source):
        touches.append((pinned.owner_of(target), memory.view_of(target), True))
        arrays.note_download(pinned.owner_of(target), target)
    op = tracking.launch_on(_stream_of(source), host, name, touches)
    if not (non_blocking and is_direct):
        tracking.wait_on_host(op.end())
    else:
        landing.hold_back(target, op)
    if not is_direct:
        pinned.access(name, target, True)
    return op


def _between_devices(host: Host, name: str, source: Tensor, target: Tensor, is_new: bool) -> Op:
    """It runs on the source's stream, between two waits with the target's."""
    sender, receiver = _stream_of(source), _stream_of(target)
    touches = memory.touches_of(source, False) + ([] if is_new else memory.touches_of(target, True))
    tracking.wait(sender, receiver.record())
    tracking.wait(receiver, tracking.launch_on(sender, host, name, touches).end())
    return receiver.launch(host, name, callers.user_site())


def _is_direct(on_host: Tensor, on_device: Tensor) -> bool:
    """Whether the GPU uses that memory itself. If not, the host copies it during the call."""
    if on_host.layout is not torch.strided or not on_host.is_pinned():
        return False
    is_alike = on_host.stride() == on_device.stride() and nccl_rules.is_dense(on_host)
    return is_alike or on_host.is_contiguous()


def _stream_of(tensor: Tensor) -> Timeline:
    return tracking.here.thread.timeline(tensor.device.index)
