"""When this process takes GPUs for its crews, and when it gives them up to a waiter."""

import contextlib
import threading
import time

from harness.driver import leases
from harness.driver.crew import Crew
from harness.driver.hosts import Machines
from harness.driver.idle import IdleCrews
from harness.errors import DeviceUnavailable, add_note
from harness.options import WorldSpec

# Starting NCCL takes seconds, so ranks that are in use keep their GPUs this long, waiters or not.
TURN_SECONDS = 10.0
REST_SECONDS = 0.25  # ranks that were idle for less are between two tests


def require_gpus(world: WorldSpec, machines: Machines) -> None:
    """Raise unless every rank can have its device."""
    if not world.kind.is_hardware:
        return
    for seat in machines.seats(world.size):
        needed = 1 if world.share_gpu else seat.local_size
        if (
            not seat.local_rank
            and (present := machines.hosts[seat.node].device_count(world.device)) < needed
        ):
            where = f" on node {seat.node}" * (seat.nodes > 1)
            raise DeviceUnavailable(
                f"needs {needed} GPU{'s' * (needed > 1)}, {present} present{where}"
            )


def has_had_its_turn(crew: Crew) -> bool:
    if (lease := crew.lease) is None:
        return False
    return time.monotonic() > lease.taken_at + TURN_SECONDS and lease.is_wanted()


class GpuSharing:
    """One fleet's leases, in the driver. Its thread stops idle crews whose GPUs are wanted."""

    def __init__(self, idle: IdleCrews) -> None:
        self.waiting: leases.Waiting = contextlib.nullcontext  # around a wait for GPUs
        self._idle = idle
        self._watcher: threading.Thread | None = None
        self._yielding = threading.Lock()
        self._stopping = threading.Event()
        self._last_return = 0.0
        self._late_errors: list[BaseException] = []

    def lease(self, world: WorldSpec, machines: Machines) -> leases.Lease | None:
        if not world.kind.is_hardware:
            return None
        with self._yielding:  # idle crews hold the very GPUs that are wanted
            self._idle.close_each(lambda crew: crew.spec.kind is world.kind)
        if len(machines.hosts) > 1:  # whatever gave the job its machines also gave it their GPUs
            return None
        needed = 1 if world.share_gpu else world.size
        return leases.acquire(needed, world.kind.candidates(needed), self.waiting)

    def watch_for_waiters(self) -> None:
        """Start the thread that gives GPUs up to waiters.

        Call it when a crew with a lease goes idle, since this process may then be busy for long.
        """
        self._last_return = time.monotonic()
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._yield_to_waiters, daemon=True)
            self._watcher.start()

    def stop_watching(self) -> None:
        if self._watcher is not None:
            self._stopping.set()
            self._watcher.join()
            self._watcher = None
            self._stopping.clear()

    def raise_late_error(self) -> None:
        """Raise the watching thread's error, if any, such as one in a wide fixture's teardown."""
        if self._late_errors:
            error = self._late_errors.pop(0)
            add_note(error, "This happened as idle ranks were stopped, to free their GPUs.")
            raise error

    def _yield_to_waiters(self) -> None:
        def should_yield(crew: Crew) -> bool:
            is_resting = time.monotonic() > self._last_return + REST_SECONDS
            return is_resting and crew.lease is not None and crew.lease.is_wanted()

        while not self._stopping.wait(REST_SECONDS / 2):
            try:
                with self._yielding:
                    self._idle.close_each(should_yield)
            except BaseException as error:
                self._late_errors.append(error)
