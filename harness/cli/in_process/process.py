"""One process's life under harness-sim: joining jobs, and leaving them."""

import contextlib
import os
import socket
import uuid
from typing import Any

import torch.distributed as dist

from harness import backends, devices
from harness._compat import groups
from harness._util.patching import wrap
from harness.cli.in_process import orders
from harness.cli.in_process.connection import Connection
from harness.cli.in_process.exits import Exit
from harness.cli.in_process.faults import ForwardedWarnings, current_test
from harness.cli.in_process.tracking import JobTracker
from harness.cli.messages import Join, Leave, ReadyToEnd
from harness.cli.settings import Settings
from harness.collectives import ledger
from harness.collectives.in_rank.intercept import Interceptor
from harness.errors import CollectiveHazard
from harness.rank import tracing
from harness.sim.machine import machine

_STORE_KEY = "harness-sim"


class Process:
    """The state of one process that has imported torch. A forked child takes its parent's over."""

    interceptor: Interceptor

    def __init__(self, settings: Settings, exits: Exit) -> None:
        self._options = settings.options()
        self._link = Connection(settings.socket_path)
        self.tracker = JobTracker(self._link)
        self.tracker.deferred_warnings = self._warnings = ForwardedWarnings(self._link)
        self._exit = exits
        exits.add(self._finish)
        self._orders: socket.socket | None = None  # while it is in a job
        self._has_aborted = False
        self._has_joined = False
        os.register_at_fork(after_in_child=self._forget_parent)

    def install_checks(self, kind: devices.DeviceKind) -> None:
        self.interceptor = Interceptor(self.tracker, kind)
        self.interceptor.begin_epoch(self._options)
        self.tracker.leave_seat()
        groups.wrap_group_creation(self._make_group)
        groups.wrap_default_group_changes(self._change_default_group)
        wrap(dist.ProcessGroup, "abort")(self._abort)
        is_on = self._options.verify is not False
        kind.configure_checks(verify=is_on, allow_hazards=self._options.allow_hazards)
        if is_on:
            machine.observers.add(self._warnings)

    def _make_group(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        size, rank, ranks_of_subgroup, backend, store = args[:5]
        if ranks_of_subgroup or dist.is_initialized() or not _has_processes(backend):
            return original(*args, **kwargs)
        self._join(store, rank, size)
        try:
            return original(*args, **kwargs)
        except BaseException:
            self._leave()
            raise

    def _join(self, store: dist.Store, rank: int, size: int) -> None:
        """Before the backend is made. No rank gets past that until all have been here."""
        if not self._has_joined:
            self._has_joined = True
            self._exit.watch_this_process()
        name = store.compare_set(_STORE_KEY, "", uuid.uuid4().hex)  # the first to come names it
        job, pages, line = self._link.join(Join(name.decode(), rank, size, current_test()))
        self._warnings.seat = job, rank
        tracing.take_seat(job, rank)
        self.tracker.take_seat(rank, ledger.Ledger(pages).pages)
        os.close(pages)
        self.interceptor.begin_epoch(self._options)
        self._has_aborted = False
        self._orders = socket.socket(fileno=line)
        self._orders.settimeout(None)
        orders.serve(self._orders, lambda: self._link.tell(ReadyToEnd()))

    def _change_default_group(self, original: Any, group: dist.ProcessGroup | None) -> None:
        if group is None:
            self._leave()
        original(group)

    def _abort(self, original: Any, group: dist.ProcessGroup) -> None:
        self._has_aborted = True  # it has given up, and its peers' calls are no fault of theirs
        original(group)

    def _leave(self) -> None:
        if self._orders is not None:
            if not (self._has_aborted or self._exit.is_failing()):
                self._finish_work()
            self._orders, self._warnings.seat = None, (None, None)
            leave = Leave(self._has_aborted or self._exit.is_failing(), self.tracker.traffic())
            self.tracker.leave_seat()
            with contextlib.suppress(OSError, EOFError):  # the command has ended
                self._link.ask(leave)

    def _finish_work(self) -> None:
        """End what the program has queued. No wait of its own is left to raise an error of that."""
        try:
            machine.finish_awaited_work()
        except dist.DistBackendError:  # for a peer that has failed, and is reported itself
            pass
        except Exception as error:
            text = "\n".join([str(error), *getattr(error, "__notes__", ())])
            self._warnings.follow(
                CollectiveHazard(f"work behind a collective failed: {text}"), None
            )

    def _finish(self) -> None:
        self._leave()
        self._link.close()

    def _forget_parent(self) -> None:
        self._has_joined = False
        self._warnings.forget()
        if self._orders is not None:
            self._orders.close()
            self._orders = None
            self.tracker.leave_seat()


def _has_processes(backend: str) -> bool:
    """Whether its ranks are known to be processes that meet, unlike the fake backend's."""
    names = backends.names_in(backend).values()
    known = (backends.GLOO, backends.NCCL)
    return backend == dist.Backend.UNDEFINED or any(backends.named(n) in known for n in names)
