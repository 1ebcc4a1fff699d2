"""A simulated NCCL communicator. It applies NCCL's rules to each call, and gloo moves the bytes."""

import contextlib
import datetime
import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from harness import backends
from harness._compat.autograd import is_unobserved
from harness._util.callers import where
from harness._util.patching import wrap
from harness.collectives.buffers import Use, uses_of
from harness.collectives.in_rank.nccl import OrderRules
from harness.sim.machine import CPU, machine
from harness.sim.machine.clocks import Event
from harness.sim.memory import usage
from harness.sim.nccl import exchanges, reductions, rules, shapes_only, streams, transfers, works
from harness.sim.nccl.deferring import Deferred
from harness.sim.nccl.in_flight import InFlight
from harness.sim.nccl.membership import Membership
from harness.sim.nccl.messages import Messages
from harness.sim.nccl.operations import Operation
from harness.sim.nccl.streams import Request
from harness.sim.nccl.transfers import Transfer
from harness.stand_ins import state

_UNUSED_TAG = 0x7FFFFF02


class _WorkOfBatch(dist.Work):
    """Stands for all calls of a batch. It is a subclass so that C++, too, waits through Python."""


class Communicator:
    """One rank's state for one group. It must not hold the group or its backend, which own it."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.membership = Membership(store, rank, size)
        self.is_closed = False
        self.batch: list[tuple[Operation, Request, torch.device]] | None = None
        """The calls being coalesced. As on NCCL, none starts before the batch ends."""
        self._messages = Messages(rank, self.membership)
        self._rules: OrderRules | None = None
        self._latest: dist.Work | None = None
        self._in_flight = InFlight()
        self._deferred = Deferred()
        self._checks_nan = backends.nccl_flag("NAN_CHECK")

    def check(self, call: Operation) -> torch.device:
        """Refuse what NCCL would, and find the device that the call is on."""
        if self.is_closed:
            raise dist.DistBackendError(
                f"NCCL communicator was aborted on rank {call.group.rank()}: its group has been "
                f"destroyed or aborted, so make a new one. Called at {where()}."
            )
        if call.name == "barrier":
            device = self._device_for_barrier(call)
        else:
            device = self._device_of(call)
            rules.check_arguments(call)
            rules.check_support(call)
        return device

    def launch(self, call: Operation) -> dist.Work:
        device, request = self.check(call), Request.of(call)
        if machine.host is not None:
            usage.by_device[device.index].add_communicator(self)
        if call.is_message and self.batch is None:
            self._messages.check_unbatched(call)
        with machine.acting_as(None):  # how the bytes are moved is none of the program's doing
            call.convert_tensors(works.host_view)
            if call.reduce_op == "PREMUL_SUM":
                call.factor = float(reductions.factor_of(call))
        if self.batch is None:
            return self._issue([call], request, device, is_batch=False)
        self.batch.append((call, request, device))
        return transfers.finished()  # so that a call which waits for its work goes on

    def end_batch(self) -> dist.Work | None:
        batch, self.batch = self.batch, None
        if batch is None:
            raise RuntimeError("_end_coalescing was called without _start_coalescing.")
        if not batch:
            return None
        calls, requests, devices = zip(*batch, strict=True)
        self._messages.check_batch(messages := [call for call in calls if call.is_message])
        request = Request.of_batch(requests, bool(messages))
        return self._issue(calls, request, devices[0], is_batch=True)

    def _issue(
        self, calls: Sequence[Operation], request: Request, device: torch.device, is_batch: bool
    ) -> dist.Work:
        """Start the calls on gloo, launch them on a stream, and give them one work."""
        first, peers = calls[0], [call.peer for call in calls if call.is_message]
        outputs, is_stacked = first.outputs, first.gathers_even_list()
        order = self._rules = self._rules or OrderRules.of(first.group, device)
        pair = first.peer if order.uses_pair(is_message=bool(peers), is_batched=is_batch) else None
        with machine.acting_as(None):
            parts, uses, notes = zip(*[self._start(call, device) for call in calls], strict=True)
        work = _WorkOfBatch() if is_batch else parts[0]
        own = streams.of(first.group, self)
        issued = works.Call(calls, request, own, own.stream(device.index, pair), order)
        issued.end_earlier, issued.is_stacked = notes[0], is_stacked and not is_batch
        # The messages of a batch progress together, so they count as in flight only from here. One
        # that C++ will wait for never does, since gloo hangs in a second wait.
        if is_batch or (peers and works.is_called_from_python()):
            confirm = functools.partial(self._messages.confirm, peers)
            used = [use for each in uses for use in each]
            issued.messages = Transfer(parts, used, device.index, confirm)
            issued.end_earlier = self._in_flight.add(issued.messages, pair, len(peers) < len(calls))
            issued.results = () if is_batch else outputs
        works.follow(work, issued)
        return work

    def flush(self, group: dist.ProcessGroup) -> None:
        """End the group's calls, as NCCL does before it shuts down. gloo would cancel them."""
        # Behind an exception, a call may never be answered, and the hang would hide the cause.
        is_failing = not isinstance(sys.exc_info()[1], SystemExit | None)
        if not (self.is_closed or is_failing or is_unobserved()):
            machine.observers.tell("group_destroying", group)
            self._in_flight.end_all()

    def close(self) -> None:
        self.is_closed = True
        self._in_flight.abandon()
        self._messages.flags.works.clear()
        for each in tuple(usage.by_device.values()):
            each.remove_communicator(self)

    def abort(self, gloo: dist.ProcessGroupGloo) -> None:
        """End a collective that is still waiting. gloo closes its connections when a wait fails."""
        self.close()
        if self._latest is not None and not self._latest.is_completed():
            scratch, soon = torch.empty(1, device=CPU), datetime.timedelta(milliseconds=1)
            for peer in set(range(gloo.size())) - {gloo.rank()}:
                with contextlib.suppress(RuntimeError):
                    dist.ProcessGroupGloo.recv(gloo, [scratch], peer, _UNUSED_TAG).wait(soon)  # type: ignore[attr-defined]

    def _start(self, call: Operation, device: torch.device) -> tuple[dist.Work, list[Use], Any]:
        """Launch or defer the call on gloo.

        Returns its work, the memory that it has yet to use, and what ends the earlier calls.
        """
        outputs, uses, end_earlier = call.outputs, uses_of(*call.read_and_written()), None
        gloo: Any = call.group._get_backend(device)
        is_moving = not call.is_message and self.membership.begin_collective(gloo, call, device)
        launch = functools.partial(self._launch_on_gloo, call, gloo, device)
        channel = (call.name, call.peer) if call.is_message else None
        if must_agree := state.is_on and not call.is_message:
            launch = functools.partial(shapes_only.agree_and_move, call, gloo, launch)
        after = self._in_flight.conflicts(uses)
        if after or must_agree or self._deferred.holds_back(channel):
            work = self._deferred.add(channel, after, launch, outputs)
        else:
            work = launch()
            uses = [] if call.name == "send" else uses  # which has taken a copy
        if not call.is_message:
            self._latest = work
            end_earlier = self._in_flight.add(Transfer([work], uses, device.index), None, True)
        if is_moving:
            work.wait()
            self.membership.confirm_move(call, device)
        return work, uses, end_earlier

    def _launch_on_gloo(self, call: Operation, gloo: Any, device: torch.device) -> dist.Work:
        if self._checks_nan:
            rules.check_nan(call)
        if call.is_message:
            return self._messages.launch(call, device)
        return (reductions.launch if call.reduce_op else exchanges.launch)(call, gloo)

    def _device_of(self, call: Operation) -> torch.device:
        first, *others = dict.fromkeys(tensor.device for tensor in call.tensors)
        for device in (first, *others):
            self.membership.check_bound(call, device)
        if others:
            raise ValueError(
                f"Tensors must be on the same device, but {call.name} got some on {first} and on "
                f"{others[0]}. Move them to this rank's device. Called at {where()}."
            )
        return first

    def _device_for_barrier(self, call: Operation) -> torch.device:
        """The device named, or else the one in use, or else NCCL's guess from the global rank."""
        if named := call.get("device_ids"):
            device = torch.device("cuda", machine.index_of(named[0]))
            self.membership.check_bound(call, device)
            return device
        rank = dist.get_rank() if dist.is_initialized() else call.group.rank()
        return self.membership.device or torch.device("cuda", rank % machine.driver.start())


# The backend is kept too, since C++ keeps gloo but not the Python object around it.
_by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Communicator, dist.ProcessGroupGloo]]
_by_group = weakref.WeakKeyDictionary()


def attach(
    group: dist.ProcessGroup, communicator: Communicator, gloo: dist.ProcessGroupGloo
) -> None:
    _by_group[group] = communicator, gloo


def of(group: dist.ProcessGroup, device: torch.device | None = None) -> Communicator | None:
    """Find the group's communicator. None if its backend for the device is not simulated NCCL."""
    entry = _by_group.get(group)
    is_ours = device is None or torch.device(device).type == "cuda"
    return entry[0] if entry and is_ours else None


def _install_batches() -> None:
    @wrap(dist.ProcessGroup, "_start_coalescing")
    def start(original: Any, group: dist.ProcessGroup, device_type: torch.device) -> None:
        if (communicator := of(group, device_type)) is None:
            original(group, device_type)
        else:
            communicator.batch = communicator.batch or []

    @contextlib.contextmanager
    def manager(
        original: Any, group: Any = None, device: Any = None, async_ops: bool = False
    ) -> Iterator[Any]:
        """Close a batch after an error, which torch leaves open to swallow later calls."""
        try:
            with original(group, device, async_ops) as opened:
                yield opened
        except BaseException:
            if (group := group or dist.group.WORLD) is not None:
                c10d._world.pg_coalesce_state.pop(group, None)
                if (communicator := of(group)) and communicator.batch is not None:
                    communicator.batch = None
                    with contextlib.suppress(RuntimeError):  # which tells the collective checks
                        group._end_coalescing(torch.device("cuda"))
            raise

    for owner in (dist, c10d):
        wrap(owner, "_coalescing_manager")(manager)


def _install_closing() -> None:
    @wrap(dist.ProcessGroup, "shutdown")
    def shutdown(original: Any, group: dist.ProcessGroup) -> None:
        if communicator := of(group):
            communicator.flush(group)
        original(group)
        if communicator:
            communicator.close()
        for stream in streams.by_owner.get(communicator or group, ()):  # the host waits for them
            machine.wait_on_host(Event(stream.clock()))

    @wrap(dist.ProcessGroup, "abort")
    def abort(original: Any, group: dist.ProcessGroup) -> None:
        original(group)
        if entry := _by_group.get(group):
            entry[0].abort(entry[1])


def install() -> None:
    _install_batches()
    _install_closing()
