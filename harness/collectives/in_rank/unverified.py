"""Under ``verify=True``, the NCCL calls whose outputs have yet to be recorded.

NCCL lets a call use the buffers of an earlier one with no wait between. Its inputs can be recorded
only once that one has ended, and that one's outputs only before it starts.
"""

import threading
import weakref
from typing import Any

import torch.distributed as dist

from harness._compat.autograd import unobserved
from harness.collectives.buffers import Index, Use
from harness.collectives.in_rank.tracker import PostedCall, Tracker


class _Call:
    """An NCCL call whose outputs are yet to be copied. It keeps no tensor alive."""

    def __init__(self, tracker: Tracker, work: dist.Work, uses: list[Use]) -> None:
        self.uses = uses
        self.future_is_done: threading.Event | None = None  # once the program has taken its future
        self._tracker = tracker
        self._work = weakref.ref(work)

    def has_ended(self) -> bool:
        if self.future_is_done is not None:
            return self.future_is_done.is_set()
        return self._work() not in self._tracker.unwaited

    def end(self) -> None:
        __tracebackhide__ = True
        with unobserved():
            if self.future_is_done is not None:
                self.future_is_done.wait()
            elif (work := self._work()) is not None:
                work.wait()


class UnverifiedCalls:
    """Makes a rank's host wait where a new call would overwrite outputs not yet copied."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._by_group: dict[str, Index[_Call]] = {}
        self._by_work = weakref.WeakKeyDictionary[dist.Work, _Call]()
        self._lock = threading.Lock()

    def add(self, work: dist.Work, posted: PostedCall) -> None:
        if posted.route is not None and (copies := posted.all_copies()):
            uses = [use for each in copies for use in each.uses()]
            call = self._by_work[work] = _Call(self._tracker, work, uses)
            with self._lock:
                self._by_group.setdefault(posted.prepared.group_name, Index()).add(call)

    def note_future(self, work: dist.Work, future: Any) -> None:
        """Record that the program took the future of ``work``.

        Its outputs are copied before that is done.
        """
        if (call := self._by_work.get(work)) is not None:
            call.future_is_done = is_done = threading.Event()
            future.add_done_callback(lambda _: is_done.set())

    def end_before(self, group_name: str, uses: list[Use]) -> None:
        __tracebackhide__ = True
        with self._lock:
            index = self._by_group.get(group_name)
            earlier = [] if index is None else index.users(uses)
        for call in earlier:
            if not call.has_ended():
                call.end()
