"""Writing this process's collectives to the log of a trace."""

import collections
import contextlib
import threading
from collections.abc import Iterator

import torch.distributed as dist

from harness._util.text import name_ranks
from harness.collectives.calls import SEND
from harness.collectives.in_rank import timeouts
from harness.collectives.in_rank.observers import observers
from harness.collectives.in_rank.tracker import PreparedCall
from harness.tracing.logs import Log
from harness.tracing.records import Called, Job, Returned, now


@contextlib.contextmanager
def recording(log: Log) -> Iterator[None]:
    observers.append(recorder := _Recorder(log))
    try:
        yield
    finally:
        observers.remove(recorder)


class _Recorder:
    """Writes each call to the log.

    It numbers them itself, since the ledger's numbers exist only with the checks on.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        self._counts: collections.Counter[tuple[Job, int]] = collections.Counter()

    def called(self, prepared: PreparedCall, is_shared: bool) -> None:
        call, rank, channel = prepared.call, dist.get_rank(), self._channel(prepared)
        members = () if call.is_wildcard else call.members(rank) if is_shared else (rank,)
        position = self._counts[channel]
        self._counts[channel] += 1
        what = call.family, call.describe(), call.nbytes, call.line, _track(prepared)
        self._log.write(
            Called(now(), threading.get_ident(), *what, rank, members, channel, position)
        )

    def returned(self, prepared: PreparedCall, error: Exception | None) -> None:
        # A call that has timed out, or lost a peer, was made all the same.
        was_refused = error is not None and not timeouts.may_have_broken_the_group(error)
        self._counts[self._channel(prepared)] -= was_refused
        self._log.write(Returned(now(), threading.get_ident(), was_refused))
        if error is not None:
            self._log.mark(error)

    def _channel(self, prepared: PreparedCall) -> tuple[Job, int]:
        seat = self._log.seat
        return "" if seat is None else seat.job, prepared.name_hash


def _track(prepared: PreparedCall) -> str:
    call = prepared.call
    if not call.is_point_to_point:
        return f"collectives of {name_ranks(call.ranks)}"
    peer = "any rank" if call.peer is None else f"rank {call.ranks[call.peer]}"
    tag = f", tag {call.tag}" if call.tag else ""
    return f"messages {'to' if call.name == SEND else 'from'} {peer}{tag}"
