"""A crew: the processes that make up one world, from their start to their end."""

import contextlib
import dataclasses
import enum
import selectors
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from harness import devices, protocol
from harness._util import host_names, scratch
from harness.collectives import ledger
from harness.collectives.in_driver import reports
from harness.collectives.in_driver.monitor import Monitor, is_balanced
from harness.collectives.in_driver.order import OrderWatch
from harness.driver import outcomes
from harness.driver.hosts import Machines, listen
from harness.driver.launcher import Launcher, Needs, rank_defaults
from harness.driver.leases import Lease
from harness.driver.listener import Listener
from harness.driver.process import RankProcess
from harness.driver.supervisor import START_UP_SECONDS, Supervisor
from harness.errors import (
    CollectiveMismatch,
    Deadlock,
    HarnessError,
    NodeLost,
    RankCrash,
    RankTimeout,
    add_note,
)
from harness.options import Options, WorldSpec
from harness.wire import messages, mirror

__tracebackhide__ = True  # the rank's own frames are what the user needs

_EXIT_SECONDS = 2.0
_KILL_SECONDS = 30.0
# A crew with a hole in it gets this long for its clean-up, which may wait on the missing rank.
_BROKEN_TIMEOUT = 5.0
# About what new ranks cost on cuda, so a longer wait for the old ones' device would gain nothing.
_DEVICE_TIMEOUT = 10.0


class State(enum.IntEnum):
    """What a crew is still good for. It only ever goes down this list."""

    READY = enum.auto()
    RETIRED = enum.auto()  # it may finish its test and clean up, but must not serve another
    BROKEN = enum.auto()  # a rank or a connection is gone, so even its clean-up may hang
    CLOSED = enum.auto()


class Failed(NamedTuple):
    """The latest task has failed. Errors in cleaning up after it may be mere effects of that."""

    rank: int | None = None  # the one to debug


class Crew:
    """The rank processes of one world. It lives in the driver, and its fleet owns it."""

    def __init__(
        self, spec: WorldSpec, launcher: Launcher, machines: Machines, lease: Lease | None
    ) -> None:
        self.spec = spec
        self.lease = lease
        self.state = State.READY
        self.failed: Failed | None = None
        self.before_close: Callable[[], None] | None = None
        self._launcher = launcher
        self._machines = machines
        self._is_local = min(len(machines.hosts), spec.size) == 1
        self._can_hang_up = spec.can_hang_up
        self._lock = threading.RLock()  # an idle crew may be closed by the thread that yields GPUs
        self._selector = selectors.DefaultSelector()
        self._processes: list[RankProcess] = []
        self._health: dict[int, protocol.Health] = {}
        self._pages: list[ledger.Page] = []
        self._order: OrderWatch | None = None
        self._held = contextlib.ExitStack()  # what is released once the ranks are gone
        self._held.enter_context(self._selector)
        if lease is not None:
            self._held.callback(lease.release)
        self._variables: dict[str, str] = {}
        if spec.shapes_only:
            self._variables[devices.DIVERTED] = self._make_folder()
        self._node_folders = [self._make_folder() for _ in range(spec.nodes) if spec.nodes > 1]
        self._surroundings = mirror.ProcessState.current()
        self._filters: list[object] | None = None
        self._initializer: protocol.Task | None = None

    def _make_folder(self) -> str:
        folder = tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True)
        return self._held.enter_context(folder)

    def start(self, helpers: tuple[str, ...], listener: Listener) -> None:
        machines, seats = self._machines, self._machines.seats(self.spec.size)
        is_local = self._is_local
        has_template = is_local and self.spec.kind.can_prepare
        template = self.spec.device, self.spec.size // self.spec.nodes
        needs = Needs(helpers, template if has_template else None)
        try:
            if self.spec.nodes > 1 and not is_local:
                raise HarnessError("nodes= simulates machines, so run this test on a single one.")
            # Bound here and handed to rank 0, so no other process can take the port in between.
            with (
                listen("127.0.0.1" if is_local else machines.listen_on) as store,
                open(ledger.create(self.spec.size), "rb", buffering=0) as book,
                open(scratch.memory_file("harness-gpus"), "rb", buffering=0) as gpus,
            ):
                mapped = self._held.enter_context(contextlib.closing(ledger.Ledger(book.fileno())))
                self._pages, self._order = mapped.pages, OrderWatch(mapped.pages)
                port = store.getsockname()[1]
                for seat in seats:
                    host = machines.hosts[seat.node]
                    shared = [book.fileno(), gpus.fileno()] * is_local
                    shared += [store.fileno()] * (seat.rank == 0)
                    lines = host.start_rank(self._launcher, seat.rank, needs, shared)
                    self._processes.append(RankProcess(seat.rank, self._selector, host, lines))

            def task_for(rank: int) -> messages.Pieces:
                start = self._describe(seats[rank], port, (*helpers, *self._launcher.preload))
                return [messages.encode(protocol.RunTask(start))]

            threads = self._supervise(
                task_for, listener, START_UP_SECONDS, Monitor(self._pages, ())
            )
            for process, thread in zip(self._processes, threads, strict=True):
                process.hang_up_thread = thread
            self._health = {}  # with init=False, ranks are good for one test only
        except BaseException as error:
            add_note(error, "This happened while the ranks were starting.")
            if isinstance(error, RankCrash) and (words := self._launcher.last_words()):
                add_note(error, f"The fork server printed:\n{words}")
            self.close()
            if isinstance(error, OSError):  # the ledger is a file too
                scratch.require_temporary_folder()
            raise

    def _describe(self, seat: devices.Seat, port: int, preload: tuple[str, ...]) -> protocol.Start:
        machines, defaults = self._machines, rank_defaults()
        shown = self.spec.simulated_seat(seat)
        variables = devices.rank_variables(
            shown, machines.address if seat.nodes > 1 else "127.0.0.1", port
        )
        if self._node_folders:
            variables["NODE_RANK"] = str(shown.node)
            variables["HOSTNAME"] = host_names.name_of(shown.node)
            variables["TMPDIR"] = self._node_folders[shown.node]
        if seat.nodes == 1:
            variables |= dict.fromkeys(
                ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), devices.LOOPBACK
            )
        else:  # gloo would go by the machine's name, which may well mean loopback there
            defaults["GLOO_SOCKET_IFNAME"] = machines.hosts[seat.node].interface
        leased = self.lease.gpus[: seat.local_size] if self.lease else None
        variables |= self.spec.kind.environment(leased) | self._variables
        inherited = machines.inherited if seat.node else None
        return protocol.Start(
            seat, self.spec, variables, defaults, self._surroundings, inherited, preload
        )

    def retire(self, to: State = State.RETIRED) -> None:
        self.state = max(self.state, to)

    def _update(self, initializer: protocol.Task | None, options: Options) -> protocol.Update:
        """What the ranks need to catch up with this process."""
        old, self._surroundings = self._surroundings, mirror.ProcessState.current()
        filters = None
        if self._filters != warnings.filters:
            self._filters, filters = list(warnings.filters), mirror.pack_filters()
        is_new, self._initializer = initializer != self._initializer, initializer
        changes = self._surroundings.changes_since(old)
        return protocol.Update(options, changes, filters, initializer if is_new else None)

    def run(
        self,
        order: protocol.RunTask,
        listener: Listener,
        options: Options,
        timeout: float | None = None,
        initializer: protocol.Task | None = None,
    ) -> list[Any]:
        """Run a task on every living rank. Returns the results, or raises the root cause."""
        task = order.task
        if task.begins_test:
            order = order._replace(update=self._update(initializer, options))
        data = messages.encode_with_files(order) if self._is_local else [messages.encode(order)]
        monitor = Monitor(self._pages, options.allow_hazards, self._order)
        self.failed = Failed()
        try:
            results = self._supervise(lambda _: data, listener, timeout or options.timeout, monitor)
            traffic = {rank: health.traffic for rank, health in self._health.items()}
            if not task.may_leave_work and (pending := monitor.conclude(traffic)):
                raise pending
        except BaseException:
            if not task.may_fail:  # if only some ranks got through, they differ
                self.retire()
            raise
        self.failed = None
        return results

    def clean_up(self, task: protocol.Task, listener: Listener, options: Options) -> list[Any]:
        """Like ``run``, but it does not report again what follows from an earlier failure."""
        with self._lock:
            if self.state is State.CLOSED:
                return []
            failed, is_broken = self.failed, self.state is State.BROKEN
            timeout = min(options.timeout, _BROKEN_TIMEOUT) if is_broken else None
            results = []
            try:
                results = self.run(
                    protocol.RunTask(task, show_locals=True), listener, options, timeout
                )
            except (CollectiveMismatch, Deadlock, NodeLost, RankTimeout) as error:
                if not (is_broken if isinstance(error, RankTimeout) else failed):
                    raise
            self.failed = failed
            return results

    def retire_if_spoilt(self, listener: Listener, options: Options) -> None:
        """Retire the ranks if a failure left a device error or a failed communicator.

        Either would fail the next task too.
        """
        if self.spec.kind.is_accelerator and self.is_ready():
            with contextlib.suppress(Exception):  # which has retired the crew
                options = dataclasses.replace(options, timeout=_DEVICE_TIMEOUT)
                self.clean_up(protocol.CheckDevice(), listener, options)

    def is_ready(self) -> bool:
        """Whether the next test would find these ranks as good as new."""
        if not self.ended_well():
            return False
        self.accept_idle_deaths()
        return self.state is State.READY

    def ended_well(self) -> bool:
        """Whether the ranks were ready when their latest task ended.

        This asks nothing of the system.
        """
        if self.state is not State.READY:
            return False
        counters: dict[str, int] = {}
        for health in self._health.values():
            agreed = all(counters.setdefault(k, n) == n for k, n in health.counters.items())
            if not (health.reusable and agreed):
                return False
        traffic = [health.traffic for health in self._health.values() if health.traffic]
        return is_balanced(traffic) and not any(each.forgotten for each in traffic)

    def accept_idle_deaths(self) -> None:
        """Retire the crew quietly if a rank is dead.

        A rank that died between tests is no fault of whichever test cleans up after it.
        """
        with self._lock:
            if self.state is not State.CLOSED and self._find_deaths():
                self.retire(State.BROKEN)
                self.failed = self.failed or Failed()

    def _find_deaths(self) -> bool:
        """Whether any rank is dead. Its machine knows that sooner than its lifeline says so."""
        for key, _ in self._selector.select(0):
            if key.data[1] == "lifeline":
                key.data[0].read_lifeline()
        for host in self._machines.hosts:
            living = {p.pid: p for p in self._processes if p.host is host and p.pid and not p.dead}
            for pid in host.dying(list(living)) if living else ():
                living[pid].dead = True
        return any(process.dead for process in self._processes)

    def close(self) -> None:
        with self._lock:
            if self.state is not State.CLOSED:
                self.accept_idle_deaths()
                self._close()

    def _close(self) -> None:
        try:
            if (clean_up := self.before_close) is not None:
                self.before_close = None
                clean_up()
        finally:
            self.state = State.CLOSED
            try:
                for process in self._processes:
                    process.dismiss()
                self._await_exits(_EXIT_SECONDS)
                for process in self._processes:
                    process.kill()
                self._await_exits(_KILL_SECONDS)
            finally:
                for process in self._processes:
                    process.close()
                self._held.close()

    def _supervise(
        self,
        task_for: Callable[[int], messages.Pieces],
        listener: Listener,
        timeout: float,
        monitor: Monitor,
    ) -> list[Any]:
        supervisor = Supervisor(
            self._processes, self._selector, listener, timeout, monitor, self._can_hang_up
        )
        was_broken, is_whole = self.state is State.BROKEN, False
        try:
            supervisor.run(task_for)
            is_whole = not (supervisor.hung_up or any(p.dead for p in self._processes))
        finally:
            if supervisor.saw_late_import:
                self._launcher.expect(is_light=False)
            if not is_whole:
                self.retire(State.BROKEN)
        self._health = supervisor.health
        error = outcomes.root_cause(
            supervisor.outcomes,
            supervisor.diagnosis,
            listener.severity,
            peers_already_lost=was_broken,
        )
        if error is None:
            return [outcome.result for outcome in supervisor.outcomes]
        for fault in supervisor.injected:
            add_note(error, f"As the test asks, {fault.describe()}.")
        self._record_failure(error, supervisor.outcomes)
        del supervisor  # pytest's plugins keep tracebacks, and with them this frame's variables
        raise error

    def _record_failure(self, error: BaseException, ends: list[outcomes.Outcome]) -> None:
        for host in self._machines.hosts[: self.spec.size]:
            host.check()
        alive = (o for o in ends if not self._processes[o.rank].dead)
        stopped = {o.rank: o.failure and o.error for o in alive if o.failure or o.stopped}
        rank = min(stopped, key=lambda r: stopped[r] is not error, default=None)
        has_crashed = any(o.death and o.error is error for o in ends)  # the others only stood by
        self.failed = Failed(None if has_crashed else rank)
        if isinstance(error, RankCrash | RankTimeout) and (
            calls := reports.latest_calls(self._pages)
        ):
            add_note(error, calls)

    def _await_exits(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        while not all(p.gone for p in self._processes) and time.monotonic() < give_up:
            for key, _ in self._selector.select(give_up - time.monotonic()):
                process, source = key.data
                if source == "lifeline":
                    process.read_lifeline()
                else:
                    process.read(source)
                    process.flush()
