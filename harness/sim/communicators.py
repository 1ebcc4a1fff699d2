"""A simulated NCCL communicator. It applies NCCL's rules to each call, and gloo moves the bytes."""

import contextlib
import datetime
import functools
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from harness import backends
from harness._compat.autograd import is_unobserved
from harness._util.patching import wrap
from harness.collectives.buffers import Use, uses_of
from harness.collectives.in_rank import nccl, syncs
from harness.sim import exchanges, in_flight, machine, nccl_rules, pending, reductions, works
from harness.sim.deferring import Deferred
from harness.sim.membership import Membership
from harness.sim.messages import Messages
from harness.sim.operations import MESSAGES, Operation

_UNUSED_TAG = 0x7FFFFF02


class _Caller(threading.local):
    is_python = False  # whether the message that is being launched comes from Python


_caller = _Caller()


class Communicator:
    """One rank's state for one group. It must not hold the group or its backend, which own it."""

    def __init__(self, store: dist.Store, rank: int, size: int, *, is_strict: bool) -> None:
        """Unless it ``is_strict``, it leaves to the collective checks what only NCCL lacks."""
        self.membership = Membership(store, rank, size)
        self.messages = Messages(rank, self.membership)
        self.is_strict = is_strict
        self.is_closed = False
        self.batch: list[tuple[Operation, torch.device]] | None = None
        """The calls being coalesced. As on NCCL, none starts before the batch ends."""
        self._latest: dist.Work | None = None
        self._in_flight = in_flight.InFlight()
        self._deferred = Deferred()
        self._checks_nan = backends.nccl_flag("NAN_CHECK")

    def check(self, call: Operation) -> torch.device:
        """Refuse what NCCL would, and find the device that the call is on."""
        __tracebackhide__ = True
        if self.is_closed and self.is_strict:
            raise dist.DistBackendError(
                f"NCCL communicator was aborted on rank {call.group.rank()}: its group has been "
                f"destroyed or aborted, so make a new one. Called at {machine.where()}."
            )
        if call.name == "barrier":
            device = self._device_for_barrier(call)
        else:
            device = self._device_of(call)
            nccl_rules.check_arguments(call)
            if self.is_strict:
                nccl_rules.check_support(call)
        return device

    def launch(self, call: Operation) -> dist.Work:
        __tracebackhide__ = True
        device = self.check(call)
        if call.name in MESSAGES and self.batch is None:
            self.messages.check_unbatched(call)
        call.convert_tensors(works.host_view)
        if call.reduce_op == "PREMUL_SUM":
            call.factor = float(reductions.factor_of(call))
        if self.batch is not None:
            self.batch.append((call, device))
            return works.finished()  # so that a call which waits for its work goes on
        work, uses = self._start(call, device)
        if call.name in MESSAGES and _caller.is_python:
            pair = call.peer if nccl.communicators_of(call.group, device)[1] else None
            self._follow(work, None, [call], uses, device, pair)
        return work

    def end_batch(self) -> dist.Work | None:
        __tracebackhide__ = True
        batch, self.batch = self.batch, None
        if batch is None:
            raise RuntimeError("_end_coalescing was called without _start_coalescing.")
        if not batch:
            return None
        calls = [call for call, _ in batch]
        self.messages.check_batch([call for call in calls if call.name in MESSAGES])
        # The messages of a batch progress together, so they are noted only once all have started.
        parts, uses = zip(*[self._start(call, device) for call, device in batch], strict=True)
        work = works.WorkOfBatch()
        self._follow(work, parts, calls, [use for own in uses for use in own], batch[0][1], None)
        return work

    def _follow(
        self,
        work: dist.Work,
        parts: Sequence[dist.Work] | None,
        calls: Sequence[Operation],
        uses: list[Use],
        device: torch.device,
        pair: int | None,
    ) -> None:
        """For a batch or a message, which gloo ends only inside a wait."""
        messages, peers = self.messages, [call.peer for call in calls if call.name in MESSAGES]
        call = pending.Pending(device.index, uses, functools.partial(works.future_of, work))

        def check() -> None:
            __tracebackhide__ = True
            note_end()
            messages.confirm(peers)

        is_to_itself = parts is None and peers == [calls[0].group.rank()]
        results = calls[0].outputs if parts is None else []
        works.complete_by_waiting(work, [] if is_to_itself else parts, results, check)
        note_end = self._in_flight.add_messages(work, call, pair, len(peers) < len(calls))

    def flush(self, group: dist.ProcessGroup) -> None:
        """NCCL ends a group's calls before it shuts down, where gloo would cancel its messages."""
        __tracebackhide__ = True
        # Behind an exception, a call may never be answered, and the hang would hide the cause.
        is_failing = not isinstance(sys.exc_info()[1], SystemExit | None)
        if self.is_strict and not (self.is_closed or is_failing or is_unobserved()):
            for listener in syncs.listeners:
                listener.group_destroyed(group)
            self._in_flight.end_all()

    def close(self) -> None:
        self.is_closed = True
        self._in_flight.abandon()

    def abort(self, gloo: dist.ProcessGroupGloo) -> None:
        """End a collective that is still waiting. gloo closes its connections when a wait fails."""
        self.close()
        if self._latest is not None and not self._latest.is_completed():
            scratch, soon = torch.empty(1, device=machine.CPU), datetime.timedelta(milliseconds=1)
            for peer in set(range(gloo.size())) - {gloo.rank()}:
                with contextlib.suppress(RuntimeError):
                    dist.ProcessGroupGloo.recv(gloo, [scratch], peer, _UNUSED_TAG).wait(soon)  # type: ignore[attr-defined]

    def _start(self, call: Operation, device: torch.device) -> tuple[dist.Work, list[Use]]:
        """Launch or defer the call. Returns its work, and the memory that it has yet to use."""
        __tracebackhide__ = True
        outputs, uses = call.outputs, uses_of(*call.read_and_written())
        is_message = call.name in MESSAGES
        gloo: Any = call.group._get_backend(device)
        is_moving = not is_message and self.membership.begin_collective(gloo, call, device)
        launch = functools.partial(self._launch_on_gloo, call, gloo, device)
        channel = (call.name, call.peer) if is_message else None
        if (after := self._in_flight.conflicts(uses)) or self._deferred.holds_back(channel):
            work = self._deferred.add(channel, after, launch, outputs)
        else:
            work = launch()
            uses = [] if call.name == "send" else uses  # which has taken a copy
        if not is_message:
            self._latest = work
            self._in_flight.add_collective(work, device.index, uses, outputs)
        if is_moving:
            work.wait()
            self.membership.confirm_move(call, device)
        return work, uses

    def _launch_on_gloo(self, call: Operation, gloo: Any, device: torch.device) -> dist.Work:
        __tracebackhide__ = True
        if self._checks_nan:
            nccl_rules.check_nan(call)
        if call.name in MESSAGES:
            return self.messages.launch(call, device)
        return (reductions.launch if call.reduce_op else exchanges.launch)(call, gloo)

    def _device_of(self, call: Operation) -> torch.device:
        __tracebackhide__ = True
        first, *others = dict.fromkeys(tensor.device for tensor in call.tensors)
        for device in (first, *others):
            self.membership.check_bound(call, device)
        if others:
            raise ValueError(
                f"Tensors must be on the same device, but {call.name} got some on {first} and on "
                f"{others[0]}. Move them to this rank's device. Called at {machine.where()}."
            )
        return first

    def _device_for_barrier(self, call: Operation) -> torch.device:
        """The device named, or else the one in use, or else NCCL's guess from the global rank."""
        __tracebackhide__ = True
        if named := call.get("device_ids"):
            device = torch.device(machine.TYPE, machine.index_of(named[0]))
            if self.is_strict:
                self.membership.check_bound(call, device)
                return device
        rank = dist.get_rank() if dist.is_initialized() else call.group.rank()
        return self.membership.device or torch.device(machine.TYPE, rank % machine.device_count())


# The backend is kept too, since C++ keeps gloo but not the Python object around it.
_by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Communicator, dist.ProcessGroupGloo]]
_by_group = weakref.WeakKeyDictionary()


def attach(
    group: dist.ProcessGroup, communicator: Communicator, gloo: dist.ProcessGroupGloo
) -> None:
    _by_group[group] = communicator, gloo


def of(group: dist.ProcessGroup, device: torch.device | None = None) -> Communicator | None:
    """None if the group's backend, for that device if one is given, is not a simulated NCCL."""
    entry = _by_group.get(group)
    is_ours = device is None or machine.rename(torch.device(device)).type == machine.TYPE
    return entry[0] if entry and is_ours else None


def _install_batches() -> None:
    @wrap(dist.ProcessGroup, "_start_coalescing")
    def start(original: Any, group: dist.ProcessGroup, device_type: torch.device) -> None:
        __tracebackhide__ = True
        if (communicator := of(group, device_type)) is None:
            original(group, device_type)
        else:
            communicator.batch = communicator.batch or []

    @wrap(dist.ProcessGroup, "_end_coalescing")
    def end(original: Any, group: dist.ProcessGroup, device_type: torch.device) -> Any:
        __tracebackhide__ = True
        communicator = of(group, device_type)
        return original(group, device_type) if communicator is None else communicator.end_batch()

    @contextlib.contextmanager
    def manager(
        original: Any, group: Any = None, device: Any = None, async_ops: bool = False
    ) -> Iterator[Any]:
        """After an error torch leaves the batch open, and it would swallow later calls."""
        __tracebackhide__ = True
        try:
            with original(group, device, async_ops) as opened:
                yield opened
        except BaseException:
            if (group := group or dist.group.WORLD) is not None:
                c10d._world.pg_coalesce_state.pop(group, None)
                if (communicator := of(group)) and communicator.batch is not None:
                    communicator.batch = None
                    with contextlib.suppress(RuntimeError):  # which tells the collective checks
                        group._end_coalescing(machine.own_device())
            raise

    for owner in (dist, c10d):
        wrap(owner, "_coalescing_manager")(manager)


def _install_messages() -> None:
    def message(original: Any, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> Any:
        """gloo hangs in a second wait for a message, so we must leave alone one that C++ awaits."""
        __tracebackhide__ = True
        _caller.is_python = True
        try:
            return original(group, *args, **kwargs)
        finally:
            _caller.is_python = False

    for name in ("send", "recv"):
        wrap(dist.ProcessGroup, name)(message)


def _install_closing() -> None:
    @wrap(dist.ProcessGroup, "shutdown")
    def shutdown(original: Any, group: dist.ProcessGroup) -> None:
        __tracebackhide__ = True
        if communicator := of(group):
            communicator.flush(group)
        original(group)
        if communicator:
            communicator.close()

    @wrap(dist.ProcessGroup, "abort")
    def abort(original: Any, group: dist.ProcessGroup) -> None:
        original(group)
        if entry := _by_group.get(group):
            entry[0].abort(entry[1])


def install() -> None:
    in_flight.install()
    _install_batches()
    _install_messages()
    _install_closing()
