"""Holding this process to ``--gpu-memory``, and measuring it for the table and the trace."""

import atexit
import contextlib
import os
import sys
import tempfile
import threading
from typing import Any

import torch
import torch.distributed as dist

from harness import devices
from harness._compat import groups
from harness.cli.figures import Figures
from harness.cli.settings import Settings
from harness.collectives.in_rank.observers import observers
from harness.collectives.in_rank.tracker import PreparedCall
from harness.rank import tracing
from harness.sim.machine import machine
from harness.sim.memory import usage


def install(settings: Settings) -> None:
    usage.configure(settings.gpu_memory, round_up=True)
    meter = _Meter(settings.figures_folder)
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
    """Measures this process. It keeps peaks of its own, since the program may reset torch's."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.forget()

    def forget(self) -> None:
        self._figures = Figures()
        self._peaks: dict[int | None, int] = {}  # by this process's number for the GPU
        self._descriptor: int | None = None
        self._lock = threading.RLock()

    def memory_changed(self, used: usage.Usage) -> None:
        if used.allocated > self._peaks.get(used.index, 0) and used.index is not None:
            self._peaks[used.index] = used.allocated
            self._figures.peaks[machine.slot_of(used.index)] = used.allocated
            self._save()

    def faulted(self, error: BaseException) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            self._figures.refusals += 1
            self._save()

    def called(self, prepared: PreparedCall, is_shared: bool) -> None:
        pass

    def returned(self, prepared: PreparedCall, error: Exception | None) -> None:
        if error is None:
            self._figures.calls += 1
            self._figures.nbytes += prepared.call.nbytes
            self._save()

    def change_default_group(self, original: Any, group: dist.ProcessGroup | None) -> None:
        original(group)
        if group is None:
            return
        if self._figures.rank not in (None, group.rank()):  # its figures so far are another rank's
            if self._descriptor is not None:
                os.close(self._descriptor)
            self.forget()
            for used in tuple(usage.by_device.values()):
                self.memory_changed(used)
        self._figures.rank = group.rank()
        self._save()

    def _save(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # this process has outlived the command
            if self._descriptor is None:
                self._descriptor, _ = tempfile.mkstemp(dir=self._folder)
            os.pwrite(self._descriptor, self._figures.encode(), 0)
