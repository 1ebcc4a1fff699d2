"""Collectives and messages under ``shapes_only``. Big ones move nothing, but meet their peers.

Small ones move their values, and with them whether those are stand-ins.
"""

import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from harness.sim.machine import CPU
from harness.sim.memory import values
from harness.sim.nccl import absent, deferring, standing_in, transfers
from harness.sim.nccl.operations import Operation
from harness.sim.ops import host_ops
from harness.stand_ins import Contents

_TRUE, _STAND_IN, _TOO_BIG = range(3)  # the worst that a member has decides for all
_FLAG_TAG = 1
Start = Callable[[Tensor], dist.Work]
# gloo cancels a message whose work is dropped. A flag ends before its message, which keeps it.
_flag_works = weakref.WeakKeyDictionary[dist.Work, dist.Work]()


def agree_and_move(
    call: Operation, gloo: dist.ProcessGroupGloo, move: Callable[[], dist.Work]
) -> dist.Work:
    """Run a collective to its end. It blocks, so it is for the thread of a deferred call."""
    if call.name == "barrier":
        return move()
    (read, written), outputs = call.read_and_written(), call.outputs
    own = _state_of(read + written if call.is_in_place and call.reduce_op else read)
    if any(values.is_missing(t) and values.is_too_big(t.nbytes, t.dtype) for t in call.tensors):
        own = _TOO_BIG
    worst, options = torch.tensor([own], device=CPU), call.with_timeout(dist.AllreduceOptions())
    options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
    transfers.wait_on_gloo(dist.ProcessGroupGloo.allreduce(gloo, [worst], options))  # type: ignore[attr-defined]
    with host_ops.unwatched():
        if worst == _TOO_BIG:
            for each in written:
                values.overwrite(each)
        else:
            call.convert_tensors(_readable)
            is_stand_in = bool(worst == _STAND_IN)
            if (members := absent.of(call.group)) is None:
                transfers.wait_on_gloo(move())
            else:
                is_stand_in |= standing_in.move(call, gloo, members)
            for each in written:
                values.note_written(each, is_stand_in)
    return transfers.finished(outputs)


def on_gloo_group(call: Operation, device: torch.device) -> dist.Work | None:
    """Defer a collective of a gloo group. Return None for a call that must go as it is."""
    gloo = call.group._get_backend(device)
    if call.is_message:
        values.note_read("send", call.read_and_written()[0])
        if call.name == "recv_" and _peer_on_gloo(call) is None:
            with host_ops.unwatched():
                values.overwrite(call.outputs[0])
            host_ops.watch_if_lacking(call.outputs[0])
    is_dense = all(each.layout is torch.strided for each in call.tensors)
    if call.is_message or not is_dense or not isinstance(gloo, dist.ProcessGroupGloo):
        return None
    written = call.read_and_written()[1] if device.type == "cpu" else []

    def launch() -> dist.Work:
        work = agree_and_move(call, gloo, call.on_gloo)
        for each in written:
            host_ops.watch_if_lacking(each)
        return work

    return deferring.defer(id(call.group), launch, call.outputs)


def _peer_on_gloo(call: Operation) -> int | None:
    """Number a message's other end as gloo does. None if it is absent."""
    if (members := absent.of(call.group)) is None:
        return call.peer
    return members.present.index(call.peer) if call.peer in members.present else None


def _state_of(hosts: list[Tensor]) -> int:
    is_true = all((found := values.of(t)) is None or found.is_exact_as(t.dtype) for t in hosts)
    return _TRUE if is_true else _STAND_IN


def _readable(host: Tensor) -> Tensor:
    """Give a small part of a missing storage memory of its own."""
    return values.with_values(host).contiguous().clone() if values.is_missing(host) else host


def start_message(call: Operation, device: torch.device, start: Start, host: Tensor) -> dist.Work:
    """Start a message. A byte goes ahead of a small one, and tells whether it is a stand-in."""
    is_send, peer = call.name == "send", _peer_on_gloo(call)
    if peer is None or values.is_too_big(host.nbytes, host.dtype):  # both ends know its size
        if not is_send:
            values.overwrite(host)
        return start(torch.zeros(1, device=CPU))
    flag = bytearray([_state_of([host]) if is_send else _STAND_IN])
    if not is_send:
        values.note_written(host, False)
        contents = values.of(host) or Contents(is_stand_in=False)
        contents.arriving = (*(each for each in contents.arriving if each[0]), flag)
        vars(host.untyped_storage())["contents"] = contents
    move = getattr(dist.ProcessGroupGloo, call.name.rstrip("_"))
    tensor = torch.frombuffer(flag, dtype=torch.uint8)
    flag_work = move(call.group._get_backend(device), [tensor], peer, _FLAG_TAG)
    _flag_works[work := start(_readable(host))] = flag_work
    return work
