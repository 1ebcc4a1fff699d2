"""Following a call from its launch until its caller has waited for it."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from harness._compat import groups
from harness._compat.autograd import unobserved
from harness._compat.dispatcher import BELOW_BACKEND_SELECT, functional_waits, op_named, register
from harness._util.patching import wrap
from harness.collectives.in_rank import nccl
from harness.collectives.in_rank.order import Order
from harness.collectives.in_rank.queues import WorkQueues
from harness.collectives.in_rank.tracker import PostedCall, Tracker
from harness.collectives.in_rank.unverified import UnverifiedCalls
from harness.collectives.launches import Kind
from harness.collectives.ledger import DESTROY, DEVICE


class Works:
    """Lives in a rank, and sees every wait that Python makes on a ``Work``."""

    def __init__(self, tracker: Tracker, order: Order, is_simulated: bool) -> None:
        self._is_simulated = is_simulated
        self._tracker = tracker
        self._order = order
        self._queues = WorkQueues(tracker)
        self.unverified = UnverifiedCalls(tracker)
        self._hooks_functional_waits = False
        self._batches: dict[str, list[PostedCall]] = {}  # being coalesced, by group
        self._holding_tensors: collections.deque[dist.Work] = collections.deque()
        groups.wrap_batches(self._start_batch, self._end_batch)
        wrap(dist.ProcessGroup, "monitored_barrier")(self._monitored_barrier)
        wrap(dist.Work, "wait")(self._wait)
        wrap(dist.Work, "is_completed")(self._is_completed)
        wrap(dist.Work, "get_future")(self._get_future)
        # Only so that a rank which blocks in it has a frame of ours on top of its stack.
        wrap(groups.Future, "wait")(lambda original, future: original(future))

    def begin_epoch(self) -> None:
        self._batches.clear()
        self._holding_tensors.clear()
        self._queues.clear()

    def device_synchronizing(self, index: int) -> None:
        __tracebackhide__ = True
        for work in self._queues.on_device(index):
            with unobserved(), self._tracker.waiting_for(DEVICE):
                work.wait()

    def group_destroying(self, group: dist.ProcessGroup) -> None:
        __tracebackhide__ = True
        tracker = self._tracker
        for work in self._queues.of_group(nccl.shared_name(group)):
            if (posted := tracker.unwaited.pop(work, None)) is None:
                continue
            self._queues.discard(work, posted)
            # The program never sees an error here, so unlike one in its own wait, it excuses no
            # call from the final verdict.
            with unobserved(), tracker.waiting_for(DESTROY), contextlib.suppress(RuntimeError):
                self._block(posted, work.wait)
                for copies in posted.all_copies():
                    copies.release()

    def open_batch(self, posted: PostedCall) -> list[PostedCall] | None:
        """Return the batch that the call joins, or None unless its group is coalescing.

        The call's own work then stands for nothing.
        """
        return self._batches.get(posted.prepared.group_name)

    def follow(self, posted: PostedCall, result: Any, from_python: bool) -> Any:
        """Takes what the op returned, which ends in its work, and gives what the caller gets."""
        if posted.is_stream_ordered:
            self._follow_on_stream(posted, _work_in(result), from_python)
            return result
        if not from_python:
            self._tracker.note_unseen_wait(posted)
        # C++ waits out of sight, so holding its works would only keep their tensors alive.
        if not (from_python or posted.call.is_point_to_point or posted.copies):
            return result
        if (work := _work_in(result)) is None:
            self._end_without_work(posted)
        elif posted.copies is None or not self._finish_when_done(posted, work) or from_python:
            self._hold(work, posted, from_python)
        else:  # C++ must not see the work as done until the outputs are copied
            boxed = groups.work_from_future(posted.future).boxed()
            return (*result[:-1], boxed) if isinstance(result, tuple) else boxed
        return result

    def let_go_of_tensors(self) -> None:
        """Drop all works at a test's end, so that the memory that is still in use is the user's.

        NCCL keeps a call's tensors until its work is waited for, and DDP never does that.
        """
        while self._holding_tensors:
            with unobserved():
                self._holding_tensors.pop().wait()
        self._batches.clear()
        self._queues.clear()
        self._tracker.drop_works()

    def _hold(self, work: dist.Work, posted: PostedCall, from_python: bool = True) -> None:
        self._tracker.unwaited[work] = posted
        self.unverified.add(work, posted)
        if from_python:  # or else C++ waits for it, and gloo hangs in a second wait for a message
            self._queues.add(work, posted)

    def _follow_on_stream(
        self, posted: PostedCall, work: dist.Work | None, from_python: bool
    ) -> None:
        """Follow a stream-ordered call.

        No future tells its end, so its outputs are copied after a wait.
        """
        if work is None:
            self._end_without_work(posted)
        elif from_python:
            self._hold(work, posted)
        else:
            self._follow_unseen_wait(posted, work)

    def _follow_unseen_wait(self, posted: PostedCall, work: dist.Work) -> None:
        options = self._tracker.options
        if posted.copies is not None:
            with unobserved():
                work.wait()
            for copies in posted.all_copies():
                copies.finish()
        elif options is not None and options.check_leaks and not self._is_simulated:
            held = self._holding_tensors
            with unobserved():
                while held and held[0].is_completed():
                    held.popleft().wait()
            held.append(work)

    def _end_without_work(self, posted: PostedCall) -> None:
        """End a call that is ordered on the current stream, and so has no work."""
        self._order.note_wait(posted.issued)
        if posted.copies is not None and not posted.call.is_point_to_point:
            posted.copies.finish()
        self._end_earlier(posted)
        self._release_before(posted)

    def _end_earlier(self, posted: PostedCall) -> None:
        """NCCL ends a communicator's calls in order, so a wait for one covers those before."""
        while (earlier := self._queues.oldest_before(posted)) is not None:
            self._release(earlier)

    def _start_batch(self, original: Any, group: dist.ProcessGroup, /, *args: Any) -> Any:
        result = original(group, *args)
        self._batches.setdefault(nccl.shared_name(group), [])
        return result

    def _end_batch(self, original: Any, group: dist.ProcessGroup, /, *args: Any) -> Any:
        """Only now are the calls launched, as by ``batch_isend_irecv``, and with one work."""
        __tracebackhide__ = True
        posted_calls = self._batches.pop(nccl.shared_name(group), [])
        issued = self._order.issue(posted_calls, Kind.BATCH)
        try:
            work = original(group, *args)
        except Exception as error:
            self._tracker.note_error(error)
            if not isinstance(error, dist.DistBackendError):  # a refusal excuses no call
                for posted in posted_calls:
                    self._tracker.note_error(error, posted)
            self._order.withdraw(issued)
            for posted in reversed(posted_calls):
                self._tracker.retract(posted)
            raise
        if work is None:
            self._order.note_wait(issued)
            for copies in filter(None, (posted.copies for posted in posted_calls)):
                copies.finish()
        elif posted_calls:
            posted_calls[0].batched, posted_calls[0].issued = posted_calls[1:], issued
            self._hold(work, posted_calls[0])
        return work

    def _finish_when_done(self, posted: PostedCall, work: dist.Work) -> bool:
        """Copy the outputs when the work's future is done.

        False if it has none, so that its wait must.
        """
        if not posted.call.is_point_to_point:  # whose future would need a thread that waits
            with contextlib.suppress(RuntimeError):
                posted.future = _with_copies(work.get_future(), posted)
                return True
        if not self._hooks_functional_waits:
            self._hooks_functional_waits = True
            for name in functional_waits():
                kernel = functools.partial(self._functional_wait, op_named(name))
                register(name, "BackendSelect", kernel, with_keys=True)
        return False

    def _wait(self, original: Any, work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        tracker = self._tracker
        if (posted := tracker.unwaited.get(work)) is not None:
            posted.is_direct = False  # waited for, even if that fails
            self._queues.discard(work, posted)
        has_timeout = any((*args, *kwargs.values()))  # a timeout of 0 means none
        try:
            if has_timeout:
                result = tracker.wait_timed(functools.partial(original, work, *args, **kwargs))
            elif posted is None:
                return original(work, *args, **kwargs)
            else:
                result = self._block(posted, original, work)
        except Exception as error:
            tracker.note_error(error, posted)
            if has_timeout and posted is None:
                tracker.note_unknown_timeout()
            raise
        if posted is not None:
            self._order.note_wait(posted.issued, has_timeout)
            self._end_earlier(posted)
        self._release(work)
        return result

    def _block(self, posted: PostedCall, wait: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        if posted.batched:  # no one call is the awaited one: any may be unanswered
            return wait(*args)
        return self._tracker.block_on(posted, wait, *args)

    def _monitored_barrier(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The one call that waits without a work."""
        __tracebackhide__ = True
        try:
            return self._tracker.wait_timed(functools.partial(original, *args, **kwargs))
        except Exception as error:
            self._tracker.note_error(error)
            raise

    def _is_completed(self, original: Any, work: dist.Work) -> Any:
        if not original(work):
            return False
        if (posted := self._tracker.unwaited.get(work)) is not None:
            while (earlier := self._queues.oldest_before(posted)) is not None:
                with unobserved():
                    if not earlier.is_completed():
                        return False
            self._release(work)
        return True

    def _get_future(self, original: Any, work: dist.Work) -> Any:
        future = original(work)
        posted = self._tracker.unwaited.pop(work, None)
        self._tracker.note_future()
        if posted is None:
            return future
        self._queues.discard(work, posted)
        self._tracker.note_unseen_wait(posted)
        if posted.is_stream_ordered:
            self._follow_unseen_wait(posted, work)
        elif posted.future is None and posted.all_copies():  # of a message or a batch
            posted.future = _with_copies(future, posted)
        if posted.future is None:
            return future
        self.unverified.note_future(work, posted.future)
        return posted.future

    def _functional_wait(self, op: Any, keys: Any, awaited: Tensor | list[Tensor]) -> Any:
        result = op.redispatch(keys & BELOW_BACKEND_SELECT, awaited)
        tensors = awaited if isinstance(awaited, list) else [awaited]
        for work, posted in list(self._tracker.unwaited.items()):
            copies = posted.copies
            if copies and posted.future is None and any(map(copies.writes_to, tensors)):
                self._release(work)
        return result

    def _release(self, work: dist.Work) -> None:
        tracker = self._tracker
        if (posted := tracker.unwaited.pop(work, None)) is None:
            return
        self._queues.discard(work, posted)
        if posted.prepared.is_wildcard and tracker.is_on:
            resolved = tracker.resolve_wildcard(posted, groups.source_of(work))
            if posted.copies is not None:
                posted.copies.place = resolved.channel, resolved.position
                posted.copies.call = resolved.call
        for copies in posted.all_copies():
            copies.release()
        self._release_before(posted)

    def _release_before(self, posted: PostedCall) -> None:
        if posted.call.name == "barrier":  # which ends only after the group's earlier collectives
            for earlier in self._queues.in_channel_before(posted):
                with unobserved():
                    earlier.is_completed()  # which releases it, if so


def _with_copies(future: Future[Any], posted: PostedCall) -> Future[Any]:
    """Return a future with the same value, which is done only once the outputs are copied."""
    pending = posted.all_copies()

    def finish(done: Future[Any]) -> Any:
        value = done.value()
        for copies in pending:
            copies.finish()
        return value

    return future.then(finish)


def _work_in(result: Any) -> dist.Work | None:
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)
