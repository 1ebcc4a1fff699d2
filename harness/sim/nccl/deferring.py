"""Start a communicator's calls in NCCL's order where gloo's would give other values.

gloo runs two collectives at a time and lets messages pass both. That shows only where two calls
share a buffer. Such a call is deferred: a thread starts it once the earlier ones have ended. The
caller goes on, as on NCCL, since blocking it would invent hangs.
"""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from harness._compat.autograd import unobserved
from harness.sim.nccl import transfers
from harness.sim.nccl.transfers import Transfer


class _Call(NamedTuple):
    after: list[Transfer]
    launch: Callable[[], dist.Work]
    outcome: Future[Any]  # its value is the call's error, or None


class Deferred:
    """The deferred calls of one group."""

    def __init__(self) -> None:
        # gloo matches calls by their order within a channel, so none may pass a deferred one.
        self._by_channel: dict[Hashable, collections.deque[_Call]] = {}
        self._lock = threading.Lock()

    def holds_back(self, channel: Hashable) -> bool:
        return channel in self._by_channel

    def add(
        self,
        channel: Hashable,
        after: list[Transfer],
        launch: Callable[[], dist.Work],
        outputs: list[Tensor],
    ) -> dist.Work:
        outcome = Future[Any]()

        def raise_error() -> None:
            if (error := outcome.value()) is not None:
                raise RuntimeError(error)

        work = transfers.followed_by([transfers.from_future(outcome)], outputs, raise_error)
        with self._lock:
            calls = self._by_channel.setdefault(channel, collections.deque())
            calls.append(_Call(after, launch, outcome))
            if len(calls) == 1:
                self._start_thread(channel)
        return work

    def _start_thread(self, channel: Hashable) -> None:
        threading.Thread(target=self._run_first, args=(channel,), daemon=True).start()

    def _run_first(self, channel: Hashable) -> None:
        """Run the first call in a new thread, since its callback may wait for the next."""
        calls = self._by_channel[channel]
        call, error = calls[0], None
        with unobserved(), torch.inference_mode():  # in which the caller may have made the tensors
            for earlier in call.after:
                earlier.end()
            try:
                transfers.wait_on_gloo(call.launch())
            except Exception as failure:
                error = str(failure)
        with self._lock:
            calls.popleft()
            if calls:
                self._start_thread(channel)
            else:
                del self._by_channel[channel]
        call.outcome.set_result(error)
