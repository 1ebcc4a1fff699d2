"""The one point that every collective passes, whether Python or C++ issues it.

It is a kernel on each ``c10d::`` op at the BackendSelect key, which every device goes through.
Calls made directly on a backend object bypass it.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from harness import stand_ins
from harness._compat import groups
from harness._compat.dispatcher import BELOW_BACKEND_SELECT, redispatcher, remove_kernels
from harness._util import PACKAGE_ROOT, callers
from harness._util.patching import wrap
from harness.collectives.buffers import uses_of
from harness.collectives.calls import NEW_GROUP, SPLIT, Call
from harness.collectives.in_rank import arguments, hazards, nccl, timeouts
from harness.collectives.in_rank.deferred_warnings import Line
from harness.collectives.in_rank.following import TrackedFollower
from harness.collectives.in_rank.injecting import Injector
from harness.collectives.in_rank.observers import observers
from harness.collectives.in_rank.order import Order, Route
from harness.collectives.in_rank.tensor_copies import TensorCopies
from harness.collectives.in_rank.tracker import PostedCall, PreparedCall, Tracker
from harness.collectives.in_rank.waits import launching
from harness.collectives.in_rank.works import Works
from harness.collectives.launches import Kind
from harness.collectives.recording import CollectiveLog
from harness.devices import DeviceKind
from harness.errors import HarnessError
from harness.options import Options

_OPS = {
    name: (op, arguments.Reader(name, op)) for name, op in arguments.communicating_ops().items()
}
# Between the user's call and the op there are only these, if the call is the user's own.
_THIN_LAYERS = ("distributed_c10d.py", "c10d_logger.py", "typing_extensions.py", "contextlib.py")
_MAX_KNOWN = 2048
_RENUMBERED = (
    "the collective checks were off for the rest of this test, because its default group numbers "
    "the ranks in its own way. Give init_process_group world.rank and world.size."
)
_UNLISTED = (
    "this call was not checked, because torch.distributed does not know its group's ranks: the "
    "group was made by hand, or has been destroyed. Use one from new_group."
)
_NO_FACTOR = (
    "verify=True did not recompute this call, because this version of torch does not show the "
    "factor of a PREMUL_SUM that is called so. Call a function of torch.distributed, or compare "
    "the result with harness.reference yourself."
)


class _CachedCall(NamedTuple):
    """What one look at a call has settled, for when the same call comes again."""

    prepared: PreparedCall
    hazards: list[hazards.Hazard]
    from_python: bool  # so its Work goes to Python, where its wait can be seen
    is_direct: bool
    is_stream_ordered: bool
    is_batchable: bool  # an open batch of its group takes it
    is_checked: bool  # or else only recorded
    timeout: float
    route: Route | None = None
    is_async: bool = True


class Interceptor:
    """Lives in a rank. It checks and records each call, and then hands it to the backend."""

    def __init__(self, tracker: Tracker, kind: DeviceKind) -> None:
        self._launcher = kind.collective_launcher()
        self._is_captured = getattr(self._launcher, "is_captured", lambda keys: False)
        self._tracker = tracker
        self._unposted = TrackedFollower(tracker)
        self.injector = Injector(tracker, getattr(self._launcher, "finish_awaited_work", bool))
        self.order = Order(tracker, getattr(self._launcher, "current_stream", None))
        self.works = Works(tracker, self.order, self._launcher is not None)
        for observer in (self.order, self.works):
            kind.watch_waits(observer)
        self._logs: list[CollectiveLog] = []
        self._known: dict[tuple[Any, ...], _CachedCall | None] = {}
        self._timeouts: dict[int, float] = {}  # by the group's name
        self._kernels: Any = None
        self._argument_checks: dict[object, Callable[..., None]] = {}  # by the op's launch
        self._refusal = ""
        groups.wrap_new_group(self._new_group)
        groups.wrap_group_creation(self._forgetting_calls)
        groups.wrap_timeout_changes(self._forgetting_calls)
        wrap(dist.ProcessGroup, "split_group")(self._split_group)
        for name in ("abort", "shutdown"):
            wrap(dist.ProcessGroup, name)(self._closing)

    def _closing(self, original: Any, group: dist.ProcessGroup) -> None:
        __tracebackhide__ = True
        if group is dist.group.WORLD:
            self._tracker.note_broken_group()
        original(group)

    def _forgetting_calls(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Clear the caches as a group is made or changed.

        A new group may get the name of one that was destroyed, and an old one a new timeout.
        """
        __tracebackhide__ = True
        self._known.clear()
        self._timeouts.clear()
        return original(*args, **kwargs)

    def timeout_of(self, group: dist.ProcessGroup) -> float:
        """Return the group's timeout, cached since asking the backend shows in a test's cost."""
        if (key := id(group)) not in self._timeouts:
            self._timeouts[key] = timeouts.of_group(group)
        return self._timeouts[key]

    def begin_epoch(self, options: Options | None = None) -> None:
        # The examples of one test make the same calls, but each must give its own warnings.
        if options is not None or self._tracker.has_skipped_checks:
            self._known.clear()
        self.order.begin_epoch()
        self._tracker.begin_epoch(options)
        self.works.begin_epoch()
        self.injector.begin_epoch()
        is_needed = self._logs or self._launcher or observers or self.injector.due
        self._set_kernels(self._tracker.is_on or bool(is_needed))

    @contextlib.contextmanager
    def recording(self) -> Iterator[CollectiveLog]:
        log = CollectiveLog()
        self._logs.append(log)
        self._set_kernels(True)
        try:
            yield log
        finally:
            self._logs.remove(log)

    @contextlib.contextmanager
    def refusing(self, explanation: str) -> Iterator[None]:
        """Refuse collectives in a block that this rank runs alone, where one could only hang."""
        self._set_kernels(True)
        self._refusal = explanation
        try:
            yield
        finally:
            self._refusal = ""

    def _set_kernels(self, wanted: bool) -> None:
        """Register or remove our kernels.

        Without them, a collective costs what it does without us.
        """
        if wanted and self._kernels is None:
            self._kernels = torch.library.Library("c10d", "IMPL")
            for name, (op, reader) in _OPS.items():
                launch = redispatcher(op)
                if self._launcher is not None:
                    launch = functools.partial(self._launcher, name, launch)
                    if check := getattr(self._launcher, "check", None):
                        self._argument_checks[launch] = functools.partial(check, name, None)
                kernel = functools.partial(self._intercept, launch, reader)
                self._kernels.m.impl(name, "BackendSelect", kernel, True)
        elif not wanted and self._kernels is not None:
            remove_kernels(self._kernels)
            self._kernels = None

    def _intercept(
        self, redispatch: Any, reader: arguments.Reader, keys: Any, /, *args: Any
    ) -> Any:
        __tracebackhide__ = True
        if self._refusal:
            raise HarnessError(f"{reader.name} was called {self._refusal}")
        if self._is_captured(keys):
            return redispatch(keys & BELOW_BACKEND_SELECT, *args)
        launching.follower = self._unposted
        group = reader.group(args)
        inputs, outputs = reader.tensors(args)
        caller = sys._getframe().f_back  # None in one of torch's own threads
        while caller is not None and caller.f_code.co_filename.startswith(PACKAGE_ROOT):
            caller = caller.f_back  # past our wrappers of the group's methods
        line = callers.user_line(caller)
        origin = group.group_name, line, caller and caller.f_code, reader.is_async(args)
        key = (*origin, *reader.key(args, inputs, outputs))
        try:
            known = self._known[key]
        except KeyError:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            ranks = self._ranks_of(group, line)
            call = ranks and reader.describe(args, inputs, outputs, ranks, line)
            timeout = reader.timeout(args) or self.timeout_of(group)
            known = None
            if call:
                device = _device_of(inputs or outputs or args)
                call = call._replace(backend=nccl.backend_among_several(group, device))
                known = self._look_at(call, group, inputs, outputs, caller, timeout)
                if known is not None and known.is_checked:
                    route = self.order.route(known.prepared, group, device)
                    known = known._replace(route=route, is_async=reader.is_async(args))
            self._known[key] = known
        onward = keys & BELOW_BACKEND_SELECT, *args
        if known is None:
            return redispatch(*onward)
        if self.injector.due:
            self.injector.before_call()
        for observer in observers:
            observer.called(known.prepared, known.is_checked)
        try:
            if known.is_checked and self._tracker.is_on:
                result = self._check_and_launch(known, reader, inputs, outputs, redispatch, onward)
            else:
                result = redispatch(*onward)
        except Exception as error:
            for observer in observers:
                observer.returned(known.prepared, error)
            raise
        for observer in observers:
            observer.returned(known.prepared, None)
        for log in self._logs:
            log._add(known.prepared.call)
        return result

    def _look_at(
        self,
        call: Call,
        group: dist.ProcessGroup,
        inputs: list[Tensor],
        outputs: list[Tensor],
        caller: FrameType | None,
        timeout: float,
    ) -> _CachedCall | None:
        """Examine a new call. None if it communicates nothing, or the backend will refuse it."""
        tensors = inputs or outputs
        has_valid_peer = (call.peer or 0) in range(len(call.ranks))
        if any(tensor.is_meta for tensor in tensors) or not has_valid_peer:
            return None
        backend = nccl.backend_of(group, tensors)
        if is_stream_ordered := backend.is_stream_ordered:
            nccl.check_list_length(call, inputs, outputs)
        if not backend.has_tags:
            call = call._replace(tag=0)
        from_python = caller is not None and caller.f_code.co_filename == c10d.__file__
        is_direct = from_python and _is_direct(caller)
        found = hazards.find(call, inputs, outputs, is_direct, backend)
        if self._ends_in_time(timeout):
            call = call._replace(times_out=True)
        prepared = self._tracker.prepare(call, nccl.shared_name(group))
        is_checked = not groups.is_fake(group)
        is_batchable = is_stream_ordered or not tensors
        facts = from_python, is_direct, is_stream_ordered, is_batchable, is_checked
        return _CachedCall(prepared, found, *facts, timeout)

    def _ends_in_time(self, timeout: float) -> bool:
        options = self._tracker.options
        return options is not None and timeout < options.timeout

    def _check_and_launch(
        self,
        known: _CachedCall,
        reader: arguments.Reader,
        inputs: list[Tensor],
        outputs: list[Tensor],
        launch: Any,
        args: Any,
    ) -> Any:
        __tracebackhide__ = True
        tracker, options = self._tracker, self._tracker.options
        assert options is not None
        prepared, found, from_python, is_direct, is_stream_ordered, is_batchable = known[:6]
        call = prepared.call
        if is_direct and (aliasing := hazards.aliased(call, inputs, outputs)):
            found = [*found, aliasing]
        for hazard in found:
            if hazard.name not in options.allow_hazards:
                if hazard.may_be_mismatch:
                    tracker.await_comparison(tracker.post(prepared))
                raise tracker.deferred_warnings.follow(hazard.error(call), call.line)
        # A peer could take a call that is posted and then refused for a mismatch with its next one.
        if not prepared.is_accepted and (check := self._argument_checks.get(launch)):
            check(*args)
            prepared.is_accepted = call.op != "premul_sum"  # whose factor may differ next time

        if options.verify:
            stand_ins.refuse("verify", *inputs, *outputs)
        if options.verify and known.route is not None:
            self.works.unverified.end_before(prepared.group_name, uses_of(inputs, outputs))
        posted = tracker.post(prepared)
        posted.is_direct, posted.is_stream_ordered = is_direct, is_stream_ordered
        posted.route, posted.is_async = known.route, known.is_async
        if call.times_out:
            posted.deadline = time.monotonic() + known.timeout
        batch = self.works.open_batch(posted) if is_batchable else None
        if batch is None and known.route is not None:
            posted.issued = self.order.issue([posted], Kind.SINGLE)
        try:
            if options.verify and (inputs or outputs):
                place = posted.channel, posted.position
                factor = None
                if call.op == "premul_sum" and (factor := reader.factor(args[1:])) is None:
                    tracker.deferred_warnings.add(_NO_FACTOR, call.line)
                posted.copies = TensorCopies(
                    place, call, inputs, outputs, tracker.link.tell, factor
                )
                if is_direct:
                    args = posted.copies.watch_writes(args)
            if self._launcher is not None:
                launching.follower = TrackedFollower(tracker, posted)
            result = launch(*args)
        except Exception as error:
            tracker.note_error(error, posted)  # first, so that a report can show the call
            # NCCL raises this once the members have met, so the call counts for all of them.
            if not isinstance(error, dist.DistBackendError):
                tracker.retract(posted)
                self.order.withdraw(posted.issued)
            raise
        finally:
            launching.follower = self._unposted
        if batch is not None:
            batch.append(posted)
            return result
        return self.works.follow(posted, result, from_python)

    def _ranks_of(self, group: dist.ProcessGroup, line: Line) -> tuple[int, ...] | None:
        tracker, ranks = self._tracker, groups.ranks_of(group)
        if (default := dist.group.WORLD) is None or ranks is None:
            if group.size() > 1:
                tracker.skip_checks(_UNLISTED, line)
            return None
        # With init=False, the user's code may number its ranks in its own way.
        is_ours = default.rank() == tracker.rank and default.size() == tracker.size
        if not (is_ours or groups.is_fake(group)):
            tracker.turn_off(_RENUMBERED, line)
        return ranks

    def _new_group(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        tracker = self._tracker
        default, line = dist.group.WORLD, callers.user_line()
        if not tracker.is_on or default is None or groups.is_fake(default):
            return original(*args, **kwargs)
        if not ((everyone := self._ranks_of(default, line)) and tracker.is_on):
            return original(*args, **kwargs)
        bound = groups.NEW_GROUP_SIGNATURE.bind(*args, **kwargs)
        given = bound.arguments
        if isinstance(given.get("ranks"), Iterator):  # which can be read only once
            given["ranks"] = list(given["ranks"])
            args, kwargs = bound.args, bound.kwargs
        new_ranks = (
            everyone if given.get("ranks") is None else tuple(sorted(map(int, given["ranks"])))
        )
        is_local = given.get("use_local_synchronization")
        if not set(new_ranks) <= set(everyone) or (is_local and tracker.rank not in new_ranks):
            return original(*args, **kwargs)
        times_out = self._ends_in_time(timeouts.in_seconds(given.get("timeout")))
        callers_ranks = new_ranks if is_local else everyone
        call = Call(NEW_GROUP, callers_ranks, line, new_ranks=new_ranks, times_out=times_out)
        posted = tracker.post(tracker.prepare(call, f"{NEW_GROUP} {new_ranks if is_local else ''}"))
        make = functools.partial(original, *args, **kwargs)
        return self._make_group(posted, make, is_member=tracker.rank in new_ranks)

    def _split_group(
        self, original: Any, parent: dist.ProcessGroup, /, *args: Any, **kwargs: Any
    ) -> Any:
        """How a mesh gets its groups if the default one is bound. All of ``parent`` take part."""
        __tracebackhide__ = True
        tracker, line = self._tracker, callers.user_line()
        split = functools.partial(self._forgetting_calls, original, parent, *args, **kwargs)
        ranks = tracker.is_on and self._ranks_of(parent, line)
        if not (ranks and tracker.is_on) or groups.is_fake(parent):
            return split()
        times_out = self._ends_in_time(timeouts.in_seconds(kwargs.get("timeout")))
        call = Call(NEW_GROUP, ranks, line, new_ranks=ranks, op=SPLIT, times_out=times_out)
        posted = tracker.post(tracker.prepare(call, f"{SPLIT} {nccl.shared_name(parent)}"))
        return self._make_group(posted, split, is_member=True)

    def _make_group(
        self, posted: PostedCall, make: Callable[[], object], is_member: bool
    ) -> object:
        __tracebackhide__ = True
        tracker = self._tracker
        try:
            return tracker.block_on(posted, make) if is_member else make()
        except (TypeError, ValueError):
            tracker.retract(posted)
            raise
        except RuntimeError as error:
            tracker.note_error(error, posted)
            raise


def _device_of(values: Sequence[object]) -> torch.device:
    """A barrier has a tensor only for this, and a call on empty lists has none."""
    return values[0].device if isinstance(values[0], Tensor) else torch.device("cpu")


def _is_direct(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_filename.endswith(_THIN_LAYERS):
        frame = frame.f_back
    return frame is not None and not frame.f_code.co_filename.startswith(callers.TORCH_ROOT)
