"""Following a call from its launch until its caller has waited for it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.collectives.tracker import Posting, Tracker
from harness.patching import BELOW_BACKEND_SELECT, register, wrap

_work_from_future = vars(torch._C._distributed_c10d)["_create_work_from_future"]
_WAIT_TENSOR = torch.ops._c10d_functional.wait_tensor.default


class Works:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._hooks_wait_tensor = False
        wrap(dist.Work, "wait")(self._wait)
        wrap(dist.Work, "is_completed")(self._is_completed)
        wrap(dist.Work, "get_future")(self._get_future)
        # Only so that a rank which blocks in it has a frame of ours on top of its stack.
        wrap(torch._C.Future, "wait")(lambda original, future: original(future))

    def follow(self, posting: Posting, result: Any, from_python: bool) -> Any:
        """Takes what the op returned, which ends in its work, and gives what the caller gets."""
        tracker, call = self._tracker, posting.call
        # C++ waits out of sight, so holding its works would only keep their tensors alive.
        if not (from_python or call.is_point_to_point or posting.evidence):
            return result
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else dist.Work.unbox(boxed)
        if work is None:  # NCCL returns none for a call that is ordered on the current stream
            if posting.evidence is not None and not call.is_point_to_point:
                posting.evidence.finish()
            self._release_before(posting)
        elif posting.evidence is None or not self._finish_when_done(posting, work) or from_python:
            tracker.unwaited[work] = posting
        else:  # C++ must not see the work as done until the evidence is taken
            boxed = _work_from_future(posting.future).boxed()
            return (*result[:-1], boxed) if isinstance(result, tuple) else boxed
        return result

    def _finish_when_done(self, posting: Posting, work: dist.Work) -> bool:
        """False if the work has no future, and so the evidence must be taken when it is awaited."""
        evidence = posting.evidence
        assert evidence is not None

        def finish(done: Any) -> Any:
            value = done.value()
            evidence.finish()
            return value

        try:
            posting.future = work.get_future().then(finish)
        except RuntimeError:
            if not self._hooks_wait_tensor:
                self._hooks_wait_tensor = True
                register(_WAIT_TENSOR.name(), "BackendSelect", self._wait_tensor, with_keys=True)
            return False
        return True

    def _wait(self, original: Any, work: dist.Work, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        posting = self._tracker.unwaited.get(work)
        if posting is None:
            return original(work, *args, **kwargs)
        posting.is_direct = False  # waited for, even if that fails
        if (args or kwargs) and any((*args, *kwargs.values())):  # a timed wait ends by itself
            result = original(work, *args, **kwargs)
        else:
            result = self._tracker.block_on(posting, original, work)
        self._release(work)
        return result

    def _is_completed(self, original: Any, work: dist.Work) -> Any:
        if is_completed := original(work):
            self._release(work)
        return is_completed

    def _get_future(self, original: Any, work: dist.Work) -> Any:
        future = original(work)
        posting = self._tracker.unwaited.pop(work, None)
        return future if posting is None or posting.future is None else posting.future

    def _wait_tensor(self, keys: Any, tensor: Tensor) -> Any:
        result = _WAIT_TENSOR.redispatch(keys & BELOW_BACKEND_SELECT, tensor)
        for work, posting in list(self._tracker.unwaited.items()):
            evidence = posting.evidence
            if evidence and posting.future is None and evidence.writes_to(tensor):
                self._release(work)
        return result

    def _release(self, work: dist.Work) -> None:
        tracker = self._tracker
        if (posting := tracker.unwaited.pop(work, None)) is None:
            return
        if posting.prepared.is_wildcard and tracker.is_on:
            resolved = tracker.resolve_wildcard(posting, work._source_rank())
            if posting.evidence is not None:
                posting.evidence.place = resolved.channel, resolved.position
                posting.evidence.call = resolved.call
        if posting.evidence is not None:
            posting.evidence.release()
        self._release_before(posting)

    def _release_before(self, posting: Posting) -> None:
        if posting.call.name == "barrier":  # which ends only after the group's earlier collectives
            for earlier, each in list(self._tracker.unwaited.items()):
                is_covered = each.channel == posting.channel and each.position < posting.position
                if is_covered and earlier.is_completed():
                    self._release(earlier)
