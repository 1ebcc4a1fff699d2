"""Calls of a gloo group that take several steps, as under ``shapes_only``, and must not block."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from harness.sim.machine.pending import Queued, pending
from harness.sim.nccl import transfers


def defer(line: object, launch: Callable[[], dist.Work], outputs: list[Tensor]) -> dist.Work:
    """Have a thread launch the call, once those before it in ``line`` have ended."""
    outcome = Future[Any]()  # its value is the call's error, or None

    def run() -> None:
        error = None
        try:
            transfers.wait_on_gloo(launch())
        except Exception as failure:
            error = str(failure)
        # In a thread of its own, since a callback may wait for the next call.
        pending.queue(outcome, Queued(lambda: outcome.set_result(error), [], ()))

    def raise_error() -> None:
        if (error := outcome.value()) is not None:
            for output in outputs:  # C++ learns of no error from a work made of a future
                vars(output.untyped_storage())["failure"] = error
            raise RuntimeError(error)

    work = transfers.followed_by([transfers.from_future(outcome)], outputs, raise_error)
    pending.queue(line, Queued(run, [], ()))
    return work
