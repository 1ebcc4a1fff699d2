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
from harness._compat.autograd import is_unobserved, unobserved
from harness._util.callers import where
from harness._util.patching import wrap
from harness.collectives.buffers import Use, uses_of
from harness.collectives.in_rank import timeouts
from harness.collectives.in_rank.nccl import OrderRules
from harness.collectives.launches import BUFFERED_BYTES
from harness.sim.machine import CPU, machine
from harness.sim.machine.captures import captures
from harness.sim.machine.clocks import Event
from harness.sim.machine.pending import Queued, pending
from harness.sim.memory import storages, usage, values
from harness.sim.nccl import (
    capturing,
    exchanges,
    reductions,
    rules,
    shapes_only,
    streams,
    transfers,
    works,
)
from harness.sim.nccl.membership import Membership
from harness.sim.nccl.messages import Messages
from harness.sim.nccl.operations import Operation
from harness.sim.nccl.streams import Request
from harness.sim.nccl.transfers import Transfer
from harness.sim.nccl.watchdog import Handling, watchdog
from harness.stand_ins import state

_UNUSED_TAG = 0x7FFFFF02


class Communicator:
    """One rank's state for one group. It must not hold the group or its backend, which own it."""

    def __init__(self, store: dist.Store, rank: int, size: int, handling: Handling) -> None:
        self.membership = Membership(store, rank, size)
        self.is_closed = False
        self.batch: list[tuple[Operation, Request, torch.device]] | None = None
        """The calls being coalesced. As on NCCL, none starts before the batch ends."""
        self._messages = Messages(rank, self.membership)
        self._rules: OrderRules | None = None
        self._handling = handling
        self._in_flight = weakref.WeakKeyDictionary[Transfer, int]()  # with its device's index
        self._met: set[tuple[int | None, torch.device]] = (
            set()
        )  # peers that it has had a message with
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
            call.results = call.outputs
            call.convert_tensors(storages.pending_host_view)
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
        order = self._rules = self._rules or OrderRules.of(first.group, device)
        pair = first.peer if order.uses_pair(is_message=bool(peers), is_batched=is_batch) else None
        results, first.results = [] if is_batch else first.results, []
        is_stacked = first.gathers_even_list() and not is_batch
        parts = []
        if (capture := captures.get(machine.current_stream(device.index))) is not None:
            capture.steps.append(capturing.step_for(calls, device, is_batch))
        else:
            with machine.acting_as(None):
                parts = [self._start(call, device) for call in calls]
        own = streams.of(first.group, self)
        issued = works.Call(calls, request, own, own.stream(device.index, pair), order)
        issued.follow(parts)
        issued.stacked = results if is_stacked else ()
        # The host blocks while NCCL connects. Only then can the two ranks' devices be compared.
        is_lazy = pair is not None or device != self.membership.device
        new = [
            p
            for p in peers
            if p == first.group.rank() or (is_lazy and (p, device) not in self._met)
        ]
        if new and parts:
            self._met.update((peer, device) for peer in new)
            issued.first_meeting = functools.partial(self._messages.confirm, new)
        works.follow(
            work := transfers.finished(results, is_for_cpp=works.is_called_unseen()), issued
        )
        return work

    def flush(self, group: dist.ProcessGroup) -> None:
        """End the group's calls, as NCCL does before it shuts down. gloo would cancel them."""
        # Behind an exception, a call may never be answered, and the hang would hide the cause.
        is_failing = not isinstance(sys.exc_info()[1], SystemExit | None)
        if not (self.is_closed or is_failing or is_unobserved()):
            machine.observers.tell("group_destroying", group)
            with unobserved(), contextlib.suppress(dist.DistBackendError):  # as for a lost peer
                pending.finish(pending.unended(self._in_flight))

    def finish_on(self, device_index: int) -> None:
        """Wait for all its calls on a device, as ``synchronize()`` does."""
        own = [each for each, index in tuple(self._in_flight.items()) if index == device_index]
        own = [each for each in own if each in pending.tasks]
        for send in (each for each in own if each.is_buffered):
            send.expect()
        pending.finish(pending.unended(each for each in own if not each.is_buffered))

    def close(self) -> None:
        self.is_closed = True
        for transfer in tuple(self._in_flight):
            pending.forget(transfer)
        for each in tuple(usage.by_device.values()):
            each.remove_communicator(self)

    def abort(self, gloo: dist.ProcessGroupGloo) -> None:
        """End the calls that are still waiting. gloo closes its connections when a wait fails."""
        waiting = [
            each for each in tuple(self._in_flight) if pending.unended([each]) and not each.is_over
        ]
        self.close()
        for transfer in waiting:
            transfer.give_up()
        if waiting:
            scratch, soon = torch.empty(1, device=CPU), datetime.timedelta(milliseconds=1)
            for peer in set(range(gloo.size())) - {gloo.rank()}:
                with contextlib.suppress(RuntimeError):
                    dist.ProcessGroupGloo.recv(gloo, [scratch], peer, _UNUSED_TAG).wait(soon)  # type: ignore[attr-defined]

    def _start(self, call: Operation, device: torch.device) -> Transfer:
        """Hand the call to gloo, now or once the earlier work on its buffers has ended."""
        gloo: Any = call.group._get_backend(device)
        seconds, is_moving = (
            call.take_timeout() or timeouts.in_seconds(gloo.options._timeout),
            False,
        )
        if not call.is_message:
            if self.membership.device is None:  # so all members must come to make a communicator
                meeting = self._new_transfer(call, gloo, device, [], seconds)
                meeting.start(functools.partial(dist.ProcessGroupGloo.barrier, gloo))  # type: ignore[attr-defined]
                self._track(meeting)
                pending.finish([meeting])
            is_moving = self.membership.begin_collective(gloo, call, device)
        launch = functools.partial(self._launch_on_gloo, call, gloo, device)
        if must_agree := state.is_on and not call.is_message:
            launch = functools.partial(shapes_only.agree_and_move, call, gloo, launch)
        uses, is_send = uses_of(*call.read_and_written()), call.name == "send"
        memory = [each.untyped_storage() for each in call.tensors]
        # A send takes a copy as it starts, so its buffer is free from then on.
        transfer = self._new_transfer(call, gloo, device, [] if is_send else uses, seconds)
        if is_send:
            transfer.is_buffered = (sent := call.outputs[0]).nbytes <= BUFFERED_BYTES
            transfer.nbytes = 0 if values.is_missing(sent) else sent.nbytes
        # gloo matches calls by their order, so none may pass one that is queued.
        after, line = (
            pending.conflicts(uses),
            (id(self), call.is_message and (call.name, call.peer)),
        )
        if after or must_agree or pending.has_queue(line):
            start = Queued(functools.partial(transfer.start, launch), uses * is_send, after)
            transfer.after = [start]
            pending.add(start)
            pending.queue(line, start)
        else:
            transfer.start(launch)
        self._track(transfer, memory)
        if is_moving:
            pending.finish([transfer])
            self.membership.confirm_move(call, device)
        return transfer

    def _new_transfer(
        self, call: Operation, gloo: Any, device: torch.device, uses: list[Use], seconds: float
    ) -> Transfer:
        channel = (id(self), call.name, call.peer) if call.is_message else None
        transfer = Transfer(uses, channel, call.follower)
        transfer.name, transfer.timeout = streams.name_of(call), seconds
        transfer.on_loss = functools.partial(watchdog.outlast_peer, self._handling)
        transfer.abort = functools.partial(_abort, weakref.ref(gloo))
        self._in_flight[transfer] = device.index
        return transfer

    def _track(self, transfer: Transfer, memory: Sequence[object] = ()) -> None:
        pending.add(transfer, memory)
        watchdog.watch(transfer, self._handling)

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


def _abort(backend: "weakref.ref[Any]") -> None:
    if (gloo := backend()) is not None:
        gloo.abort()


def finish_on(device_index: int) -> None:
    for communicator, _ in tuple(_by_group.values()):
        communicator.finish_on(device_index)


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
        for stream in streams.by_owner.get(
            communicator or group, ()
        ):  # the host has waited for them
            machine.wait_on_host(Event(stream.clock()))

    @wrap(dist.ProcessGroup, "abort")
    def abort(original: Any, group: dist.ProcessGroup) -> None:
        original(group)
        if entry := _by_group.get(group):
            entry[0].abort(entry[1])


def install() -> None:
    _install_batches()
    _install_closing()
