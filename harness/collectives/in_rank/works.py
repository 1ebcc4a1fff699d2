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
from harness.collectives.in_rank import nccl, syncs
from harness.collectives.in_rank.order import Order
from harness.collectives.in_rank.queues import Queues
from harness.collectives.in_rank.tracker import Posting, Tracker
from harness.collectives.in_rank.unverified import Unverified
from harness.collectives.launches import Kind
from harness.collectives.ledger import DESTROY, DEVICE


class Works(syncs.Listener):
    """Lives in a rank, and sees every wait that Python makes on a ``Work``."""

    def __init__(self, tracker: Tracker, order: Order) -> None:
        self._tracker = tracker
        self._order = order
        self._queues = Queues(tracker)
        self.unverified = Unverified(tracker)
        self._hooks_functional_waits = False
        self._batches: dict[str, list[Posting]] = {}  # being coalesced, by group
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

    def device_synchronized(self, index: int) -> None:
        __tracebackhide__ = True
        for work in self._queues.on_device(index):
            with unobserved(), self._tracker.waiting_for(DEVICE):
                work.wait()

    def group_destroyed(self, group: dist.ProcessGroup) -> None:
        __tracebackhide__ = True
        tracker = self._tracker
        for work in self._queues.of_group(nccl.shared_name(group)):
            if (posting := tracker.unwaited.pop(work, None)) is None:
                continue
            self._queues.discard(work, posting)
            # The program never sees an error here, so unlike one in its own wait, it excuses no
            # call from the final verdict.
            with unobserved(), tracker.waiting_for(DESTROY), contextlib.suppress(RuntimeError):
                self._block(posting, work.wait)
                for evidence in posting.all_evidence():
                    evidence.release()

    def open_batch(self, posting: Posting) -> list[Posting] | None:
        """Return the batch that the call joins, or None unless its group is coalescing.

        The call's own work then stands for nothing.
        """
        return self._batches.get(posting.prepared.group_name)

    def follow(self, posting: Posting, result: Any, from_python: bool) -> Any:
        """Takes what the op returned, which ends in its work, and gives what the caller gets."""
        if posting.is_stream_ordered:
            self._follow_on_stream(posting, _work_in(result), from_python)
            return result
        if not from_python:
            self._tracker.note_unseen_wait(posting)
        # C++ waits out of sight, so holding its works would only keep their tensors alive.
        if not (from_python or posting.call.is_point_to_point or posting.evidence):
            return result
        if (work := _work_in(result)) is None:
            self._end_without_work(posting)
        elif posting.evidence is None or not self._finish_when_done(posting, work) or from_python:
            self._hold(work, posting, from_python)
        else:  # C++ must not see the work as done until the outputs are copied
            boxed = groups.work_from_future(posting.future).boxed()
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

    def _hold(self, work: dist.Work, posting: Posting, from_python: bool = True) -> None:
        self._tracker.unwaited[work] = posting
        self.unverified.add(work, posting)
        if from_python:  # or else C++ waits for it, and gloo hangs in a second wait for a message
            self._queues.add(work, posting)

    def _follow_on_stream(
        self, posting: Posting, work: dist.Work | None, from_python: bool
    ) -> None:
        """Follow a stream-ordered call.

        No future tells its end, so its outputs are copied after a wait.
        """
        if work is None:
            self._end_without_work(posting)
        elif from_python:
            self._hold(work, posting)
        else:
            self._follow_unseen_wait(posting, work)

    def _follow_unseen_wait(self, posting: Posting, work: dist.Work) -> None:
        options = self._tracker.options
        if posting.evidence is not None:
            with unobserved():
                work.wait()
            for evidence in posting.all_evidence():
                evidence.finish()
        elif options is not None and options.check_leaks:
            held = self._holding_tensors
            with unobserved():
                while held and held[0].is_completed():
                    held.popleft().wait()
            held.append(work)

    def _end_without_work(self, posting: Posting) -> None:
        """End a call that is ordered on the current stream, and so has no work."""
        self._order.note_wait(posting.issued)
        if posting.evidence is not None and not posting.call.is_point_to_point:
            posting.evidence.finish()
        self._end_earlier(posting)
        self._release_before(posting)

    def _end_earlier(self, posting: Posting, *args: Any, **kwargs: Any) -> None:
        """NCCL ends a communicator's calls in order, so a wait for one is a wait for those before.

        gloo does not, so in NCCL's place it is made to. The arguments are those of the wait.
        """
        __tracebackhide__ = True
        while (earlier := self._queues.oldest_before(posting)) is not None:
            if posting.is_stream_ordered:
                self._release(earlier)
            else:
                with unobserved(), self._tracker.waiting_for(posting.number):
                    earlier.wait(*args, **kwargs)

    def _start_batch(self, original: Any, group: dist.ProcessGroup, /, *args: Any) -> Any:
        result = original(group, *args)
        self._batches.setdefault(nccl.shared_name(group), [])
        return result

    def _end_batch(self, original: Any, group: dist.ProcessGroup, /, *args: Any) -> Any:
        """Only now are the calls launched, as by ``batch_isend_irecv``, and with one work."""
        __tracebackhide__ = True
        postings = self._batches.pop(nccl.shared_name(group), [])
        issued = self._order.issue(postings, Kind.BATCH)
        try:
            work = original(group, *args)
        except Exception as error:
            self._tracker.note_error(error)
            if not isinstance(error, dist.DistBackendError):  # a refusal excuses no call
                for posting in postings:
                    self._tracker.note_error(error, posting)
            self._order.withdraw(issued)
            for posting in reversed(postings):
                self._tracker.retract(posting)
            raise
        if work is None:
            self._order.note_wait(issued)
            for evidence in filter(None, (posting.evidence for posting in postings)):
                evidence.finish()
        elif postings:
            postings[0].batched, postings[0].issued = postings[1:], issued
            self._hold(work, postings[0])
        return work

    def _finish_when_done(self, posting: Posting, work: dist.Work) -> bool:
        """Copy the outputs when the work's future is done.

        False if it has none, so that its wait must.
        """
        if not posting.call.is_point_to_point:  # whose future would need a thread that waits
            with contextlib.suppress(RuntimeError):
                posting.future = _with_evidence(work.get_future(), posting)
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
        if (posting := tracker.unwaited.get(work)) is not None:
            posting.is_direct = False  # waited for, even if that fails
            self._queues.discard(work, posting)
        has_timeout = any((*args, *kwargs.values()))  # a timeout of 0 means none
        try:
            if has_timeout:
                result = tracker.wait_timed(functools.partial(original, work, *args, **kwargs))
            elif posting is None:
                return original(work, *args, **kwargs)
            else:
                result = self._block(posting, original, work)
        except Exception as error:
            tracker.note_error(error, posting)
            if has_timeout and posting is None:
                tracker.note_unknown_timeout()
            raise
        if posting is not None:
            self._order.note_wait(posting.issued, has_timeout)
            self._end_earlier(posting, *args, **kwargs)
        self._release(work)
        return result

    def _block(self, posting: Posting, wait: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        if posting.batched:  # no one call is the awaited one: any may be unanswered
            return wait(*args)
        return self._tracker.block_on(posting, wait, *args)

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
        if (posting := self._tracker.unwaited.get(work)) is not None:
            while (earlier := self._queues.oldest_before(posting)) is not None:
                with unobserved():
                    if not earlier.is_completed():
                        return False
            self._release(work)
        return True

    def _get_future(self, original: Any, work: dist.Work) -> Any:
        future = original(work)
        posting = self._tracker.unwaited.pop(work, None)
        self._tracker.note_future()
        if posting is None:
            return future
        self._queues.discard(work, posting)
        self._tracker.note_unseen_wait(posting)
        if posting.is_stream_ordered:
            self._follow_unseen_wait(posting, work)
        elif posting.future is None and posting.all_evidence():  # of a message or a batch
            posting.future = _with_evidence(future, posting)
        if posting.future is None:
            return future
        self.unverified.note_future(work, posting.future)
        return posting.future

    def _functional_wait(self, op: Any, keys: Any, awaited: Tensor | list[Tensor]) -> Any:
        result = op.redispatch(keys & BELOW_BACKEND_SELECT, awaited)
        tensors = awaited if isinstance(awaited, list) else [awaited]
        for work, posting in list(self._tracker.unwaited.items()):
            evidence = posting.evidence
            if evidence and posting.future is None and any(map(evidence.writes_to, tensors)):
                self._release(work)
        return result

    def _release(self, work: dist.Work) -> None:
        tracker = self._tracker
        if (posting := tracker.unwaited.pop(work, None)) is None:
            return
        self._queues.discard(work, posting)
        if posting.prepared.is_wildcard and tracker.is_on:
            resolved = tracker.resolve_wildcard(posting, groups.source_of(work))
            if posting.evidence is not None:
                posting.evidence.place = resolved.channel, resolved.position
                posting.evidence.call = resolved.call
        for evidence in posting.all_evidence():
            evidence.release()
        self._release_before(posting)

    def _release_before(self, posting: Posting) -> None:
        if posting.call.name == "barrier":  # which ends only after the group's earlier collectives
            for earlier in self._queues.in_channel_before(posting):
                with unobserved():
                    earlier.is_completed()  # which releases it, if so


def _with_evidence(future: Future[Any], posting: Posting) -> Future[Any]:
    """Return a future with the same value, which is done only once the outputs are copied."""
    pending = posting.all_evidence()

    def finish(done: Future[Any]) -> Any:
        value = done.value()
        for evidence in pending:
            evidence.finish()
        return value

    return future.then(finish)


def _work_in(result: Any) -> dist.Work | None:
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)
