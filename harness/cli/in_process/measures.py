"""Measuring this process for the table, the report and the trace."""

import atexit
import contextlib
import os
import pickle
import sys
import tempfile
import threading
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness import devices
from harness._compat import groups
from harness._util import callers
from harness.cli.figures import Details, Figures, GpuUse
from harness.cli.in_process.exits import Exit
from harness.cli.settings import Settings
from harness.collectives.calls import RECV
from harness.collectives.in_rank.observers import observers
from harness.collectives.in_rank.tracker import PreparedCall
from harness.rank import tracing
from harness.sim.machine import machine
from harness.sim.memory import usage
from harness.sim.nccl import absent

_GROWTH = 1.25  # of a peak, after which it is split anew, in case the process gets killed


def install(settings: Settings, exits: Exit) -> None:
    meter = _Meter(settings, exits)
    if settings.syncs:
        register_optimizer_step_post_hook(meter.end_start_up)
    machine.observers.add(meter)
    observers.append(meter)
    groups.wrap_default_group_changes(meter.change_default_group)
    os.register_at_fork(after_in_child=meter.forget)
    if settings.trace is not None:
        tracing.Recording(settings.logs_folder, devices.named("simcuda"))
        atexit.register(_mark_uncaught_error)


def _mark_uncaught_error() -> None:
    if (error := getattr(sys, "last_value", None)) is not None:
        tracing.mark(error)


class _Meter:
    """Measures this process. Its peaks are the simulator's own, which a program cannot reset."""

    def __init__(self, settings: Settings, exits: Exit) -> None:
        self._settings, self._exits = settings, exits
        exits.add(self._end)
        self.forget()

    def forget(self) -> None:
        self._figures, self._details = Figures(node=self._settings.node), Details()
        self._has_stepped = False
        self._split_at: dict[int, int] = {}  # each GPU's peak when it was last split
        self._descriptor: int | None = None
        self._lock = threading.RLock()

    def memory_grew(self, used: usage.Usage) -> None:
        peak, use = used.peaks[0], self._figures.gpus.get(used.slot) or GpuUse(used.first_line)
        use.allocated, use.reserved = peak.allocated, peak.reserved
        use.outside = max(use.outside, sum(peak.outside.values()))
        use.has_communicator |= used.has_communicator
        self._figures.gpus[used.slot] = use
        if peak.allocated > _GROWTH * self._split_at.get(used.slot, 0):
            self._split(used)
        self._save()

    def surveyed(self) -> None:
        for used in tuple(usage.by_device.values()):
            if used.slot in self._figures.gpus:
                self._split(used)
        self._save()

    def stand_in_read(self, how: str, line: tuple[str, int] | None, decides_shape: bool) -> None:
        reads, key = self._details.reads, (callers.describe(line), how)
        if key not in reads or decides_shape > reads[key]:
            reads[key] = decides_shape
            self._figures.pickled_details = pickle.dumps(self._details)
            self._save()

    def syncing(self, op: str) -> None:
        if self._settings.syncs:
            self._details.syncs.setdefault((callers.where(), op), [0, 0])[self._has_stepped] += 1
            self._figures.pickled_details = pickle.dumps(self._details)
            self._save()

    def end_start_up(self, *_: object) -> None:
        self._has_stepped = True

    def host_memory_grew(self, nbytes: int) -> None:
        self._figures.host_bytes = nbytes
        self._save()

    def ran_out(self) -> None:
        self._figures.refusals += 1
        self.surveyed()

    def called(self, prepared: PreparedCall, is_shared: bool) -> None:
        pass

    def returned(self, prepared: PreparedCall, error: Exception | None) -> None:
        if error is not None:
            return
        call, figures = prepared.call, self._figures
        figures.calls += 1
        figures.nbytes += call.nbytes
        if self._settings.nodes > 1 and (rank := figures.rank) is not None:
            sums, members = figures.bytes_by_members, call._replace(started=()).members(rank)
            sums[members] = sums.get(members, 0) + call.nbytes
        if call.started and len(call.ranks) > 1:
            self._note_absent(prepared)
        self._save()

    def _note_absent(self, prepared: PreparedCall) -> None:
        call, sources = prepared.call, self._details.sources
        self._figures.calls_alone += not prepared.peers
        source = {RECV: call.peer, "broadcast": call.root, "scatter": call.root}.get(call.name)
        if source is None or (rank := call.ranks[source]) in call.started:
            return
        if (found := (callers.describe(call.line), rank)) not in sources:
            sources.add(found)
            self._figures.pickled_details = pickle.dumps(self._details)

    def change_default_group(self, original: Any, group: dist.ProcessGroup | None) -> None:
        original(group)
        if group is None:
            self._end()
            return
        if self._figures.rank not in (None, group.rank()):  # its figures so far are another rank's
            if self._descriptor is not None:
                os.close(self._descriptor)
            self.forget()
            for used in tuple(usage.by_device.values()):
                if used.has_context:
                    used.restart_peak()
                    self.memory_grew(used)
        self._figures.rank, self._figures.has_ended_well = group.rank(), False
        self._save()

    def _split(self, used: usage.Usage) -> None:
        self._split_at[used.slot] = used.peaks[0].allocated
        self._details.breakdowns[used.slot] = used.breakdown(used.peaks[0])
        self._figures.pickled_details = pickle.dumps(self._details)

    def _end(self) -> None:
        if self._descriptor is not None:
            self._figures.has_ended_well = not self._exits.is_failing()
            self._details.wanted = absent.world.wanted
            self._figures.pickled_details = pickle.dumps(self._details)
            self.surveyed()

    def _save(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # this process has outlived the command
            if self._descriptor is None:
                self._descriptor, _ = tempfile.mkstemp(dir=self._settings.figures_folder)
                self._exits.watch_this_process()
            os.pwrite(self._descriptor, self._figures.encode(), 0)
