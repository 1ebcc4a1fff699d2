"""The works that Python holds and has yet to wait for, in the order in which they were issued."""

import collections
import itertools
import threading
from collections.abc import Callable

import torch.distributed as dist

from harness.collectives.in_rank.tracker import PostedCall, Tracker
from harness.collectives.launches import P2P_ORDER

_Works = collections.OrderedDict[dist.Work, PostedCall]


class WorkQueues:
    """An index of the tracker's works, so that no wait has to look through all of them."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._by_queue: dict[int | None, _Works] = {}  # NCCL's. None has those that keep no order.
        self._by_channel: dict[int, _Works] = {}  # collectives, of any backend
        self._lock = threading.RLock()

    def clear(self) -> None:
        with self._lock:
            self._by_queue, self._by_channel = {}, {}

    def add(self, work: dist.Work, posted: PostedCall) -> None:
        with self._lock:
            if posted.issued is not None:
                self._by_queue.setdefault(self._queue_of(posted), _Works())[work] = posted
            if not posted.call.is_point_to_point:
                self._by_channel.setdefault(posted.channel, _Works())[work] = posted

    def discard(self, work: dist.Work, posted: PostedCall) -> None:
        with self._lock:
            if posted.issued is not None:
                self._by_queue.get(self._queue_of(posted), _Works()).pop(work, None)
            self._by_channel.get(posted.channel, _Works()).pop(work, None)

    def oldest_before(self, posted: PostedCall) -> dist.Work | None:
        """Return the first work that NCCL must end before it starts ``posted``."""
        if (queue := self._queue_of(posted)) is None or not self._tracker.is_on:
            return None
        with self._lock:
            for work, oldest in self._by_queue.get(queue, {}).items():
                return work if oldest.number < posted.number else None
        return None

    def in_channel_before(self, posted: PostedCall) -> list[dist.Work]:
        with self._lock:
            works = self._by_channel.get(posted.channel, _Works()).items()
            before = itertools.takewhile(lambda each: each[1].position < posted.position, works)
            return [work for work, _ in before]

    def on_device(self, index: int) -> list[dist.Work]:
        """Return NCCL's works on that device, oldest first."""
        return self._where(lambda each: each.issued and each.issued.route.device_index == index)

    def of_group(self, name: str) -> list[dist.Work]:
        """Return NCCL's works of that group, oldest first."""
        return self._where(lambda each: each.prepared.group_name == name)

    def _where(self, is_wanted: Callable[[PostedCall], object]) -> list[dist.Work]:
        with self._lock:
            found = [
                (posted.number, work)
                for works in self._by_queue.values()
                for work, posted in works.items()
                if is_wanted(posted)
            ]
        found.sort(key=lambda each: each[0])
        return [work for _, work in found if work in self._tracker.unwaited]

    def _queue_of(self, posted: PostedCall) -> int | None:
        if (issued := posted.issued) is None or (options := self._tracker.options) is None:
            return None
        is_free = P2P_ORDER in options.allow_hazards and posted.call.is_point_to_point
        return None if is_free else issued.launch.queue
