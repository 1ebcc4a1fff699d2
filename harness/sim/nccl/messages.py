"""Sends and receives as on NCCL: without tags, in memory order, and to oneself in a batch."""

import collections
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.futures import Future

from harness._util.callers import where
from harness.sim.nccl import shapes_only, transfers
from harness.sim.nccl.membership import Membership
from harness.sim.nccl.operations import Operation
from harness.sim.ops import host_ops
from harness.stand_ins import state

_SINGLE = {inspect.unwrap(function).__code__ for function in (c10d.isend, c10d.irecv)}
_BATCH = inspect.unwrap(c10d.batch_isend_irecv).__code__


class Messages:
    """One rank's messages in one group. gloo has no connection from a rank to itself."""

    def __init__(self, rank: int, membership: Membership) -> None:
        self._rank = rank
        self._membership = membership
        # Messages to itself whose other half has yet to come: either all sends, or all receives.
        self._unpaired: collections.deque[tuple[str, Tensor, Future[Any]]] = collections.deque()
        self._pairing = threading.Lock()  # deferred halves come in threads of their own

    def check_unbatched(self, call: Operation) -> None:
        """Refuse a lone message to oneself. Only the stack tells it from one in C++'s batch."""
        if call.peer == self._rank:
            callers = {frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())}
            if callers & _SINGLE and _BATCH not in callers:
                _refuse_unpaired()

    def check_batch(self, calls: Sequence[Operation]) -> None:
        own = [call for call in calls if call.peer == self._rank]
        sends = [call.outputs[0] for call in own if call.name == "send"]
        receives = [call.outputs[0] for call in own if call.name != "send"]
        if len(sends) != len(receives):
            _refuse_unpaired()
        for pair in zip(sends, receives, strict=True):
            _check_pair(*pair)

    def launch(self, call: Operation, device: torch.device) -> dist.Work:
        tensor = call.outputs[0]
        if not tensor.is_contiguous():  # but dense
            tensor = tensor.as_strided((tensor.numel(),), (1,))
        start = functools.partial(self._start, call, device)
        if state.is_on and call.peer != self._rank:
            return shapes_only.start_message(call, device, start, tensor)
        return start(tensor)

    def _start(self, call: Operation, device: torch.device, tensor: Tensor) -> dist.Work:
        if call.name == "send":  # so that a later call may write there, as once NCCL has sent it
            tensor = host_ops.for_host_views("clone")(tensor)
        if call.peer == self._rank:
            with self._pairing:
                return self._to_itself(call.name, tensor)
        self._membership.begin_message(device)
        call.args[0], call.args[-1] = [tensor], 0  # the last is the tag
        return call.on_gloo()

    def confirm(self, peers: Sequence[int | None]) -> None:
        """Check the messages with those peers, after a wait for them."""
        for peer in peers:
            if peer == self._rank and self._unpaired:
                self._unpaired.clear()
                _refuse_unpaired()
            if peer is not None:
                self._membership.confirm_message(peer)

    def _to_itself(self, name: str, tensor: Tensor) -> dist.Work:
        done = Future[Any]()
        if not self._unpaired or self._unpaired[0][0] == name:
            self._unpaired.append((name, tensor, done))
            return transfers.from_future(done)
        _, other, other_done = self._unpaired.popleft()
        sent, received = (tensor, other) if name == "send" else (other, tensor)
        _check_pair(sent, received)
        with torch.inference_mode():  # in which the caller may have made the tensor
            host_ops.for_host_views("copy_")(received, sent.reshape(received.shape))
        other_done.set_result([other])
        done.set_result([tensor])
        return transfers.from_future(done)


def _check_pair(sent: Tensor, received: Tensor) -> None:
    if (sent.dtype, sent.numel()) != (received.dtype, received.numel()):
        raise dist.DistBackendError(
            f"a rank sends itself {sent.numel()} elements of {sent.dtype}, and expects "
            f"{received.numel()} of {received.dtype}. NCCL needs both to agree. "
            f"Called at {where()}."
        )


def _refuse_unpaired() -> NoReturn:
    raise dist.DistBackendError(
        "Trying to send to self without a matching recv, or the reverse. NCCL needs both in one "
        f"batch_isend_irecv. Add the other half, or copy the tensor. Called at {where()}."
    )
