"""A crew: the processes that make up one world, from their start to their end."""

import contextlib
import dataclasses
import selectors
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from harness import devices, scratch
from harness.collectives import ledger, reports
from harness.collectives.monitor import Monitor, is_balanced
from harness.driver import gpus, outcomes
from harness.driver.hosts import Site, listen
from harness.driver.launcher import Launcher, rank_defaults
from harness.driver.leases import Lease
from harness.driver.listener import Listener
from harness.driver.process import RankProcess
from harness.driver.supervisor import START_UP_SECONDS, Supervisor
from harness.errors import CollectiveMismatch, Deadlock, NodeLost, RankCrash, RankTimeout, add_note
from harness.options import Options, WorldSpec
from harness.wire import messages, mirror
from harness.wire.parcels import Parcel

__tracebackhide__ = True  # the rank's own frames are what the user needs

_EXIT_SECONDS = 2.0
_KILL_SECONDS = 30.0
# A crew with a hole in it gets this long for its clean-up, which may wait on the missing rank.
_BROKEN_TIMEOUT = 5.0
# About what new ranks cost on cuda, so a longer wait for the old ones' device would gain nothing.
_DEVICE_TIMEOUT = 10.0


class Crew:
    def __init__(
        self, spec: WorldSpec, launcher: Launcher, site: Site, lease: Lease | None
    ) -> None:
        self.spec = spec
        self.lease = lease
        self.failed_rank: int | None = None  # the one to debug, after a task that failed
        self.closed = False
        self.spent = False  # it may still clean up, but must not serve another test
        self.broken = False  # a rank or a connection is gone
        self.before_close: Callable[[], None] | None = None
        self._launcher = launcher
        self._site = site
        self._lock = threading.RLock()  # an idle crew may be closed by the thread that yields GPUs
        self._selector = selectors.DefaultSelector()
        self._processes: list[RankProcess] = []
        self._health: dict[int, messages.Health] = {}
        self._has_failed = False
        self._pages: list[ledger.Page] = []
        self._held = contextlib.ExitStack()  # what is released once the ranks are gone
        self._held.enter_context(self._selector)
        if lease is not None:
            self._held.callback(lease.release)
        self._surroundings = mirror.Surroundings.current()
        self._filters: list[Any] | None = None
        self._initializer: Parcel | None = None

    def start(self, helpers: tuple[str, ...], listener: Listener) -> None:
        site, seats = self._site, self._site.seats(self.spec.size)
        is_local = seats[0].nodes == 1
        try:
            # Bound here and handed to rank 0, so no other process can take the port in between.
            with (
                listen("127.0.0.1" if is_local else site.listen_on) as store,
                open(ledger.create(self.spec.size), "rb", buffering=0) as book,
            ):
                mapped = self._held.enter_context(contextlib.closing(ledger.Ledger(book.fileno())))
                self._pages = mapped.pages
                port = store.getsockname()[1]
                for seat in seats:
                    host = site.hosts[seat.node]
                    shared = [book.fileno()] * is_local + [store.fileno()] * (seat.rank == 0)
                    lines = host.start_rank(self._launcher, seat.rank, helpers, shared)
                    self._processes.append(RankProcess(seat.rank, self._selector, host, lines))

            def task_for(rank: int) -> bytes:
                start = self._describe(seats[rank], port, (*helpers, *self._launcher.preload))
                return messages.encode(
                    messages.Task("harness.rank.runtime:Runtime.start", (start,))
                )

            self._supervise(task_for, listener, START_UP_SECONDS, Monitor(self._pages, ()))
            self._health = {}  # with init=False, ranks are good for one test only
        except BaseException as error:
            add_note(error, "This happened while the ranks were starting.")
            if isinstance(error, RankCrash) and (words := self._launcher.last_words()):
                add_note(error, f"The fork server printed:\n{words}")
            self.close()
            if isinstance(error, OSError):  # the ledger is a file too
                scratch.require_temporary_folder()
            raise

    def _describe(self, seat: devices.Seat, port: int, preload: tuple[str, ...]) -> messages.Start:
        site, defaults = self._site, rank_defaults()
        variables = devices.rank_variables(
            seat, site.address if seat.nodes > 1 else "127.0.0.1", port
        )
        if seat.nodes == 1:
            variables |= dict.fromkeys(
                ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), devices.LOOPBACK
            )
        else:  # gloo would go by the machine's name, which may well mean loopback there
            defaults["GLOO_SOCKET_IFNAME"] = site.hosts[seat.node].interface
        if not self._launcher.sees_gpus:
            variables |= gpus.HIDDEN
        if self.lease is not None:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.lease.gpus[: seat.local_size])
        inherited = site.inherited if seat.node else None
        return messages.Start(
            seat, self.spec, variables, defaults, self._surroundings, inherited, preload
        )

    def update(self, initializer: Parcel | None) -> messages.Update:
        """What the ranks need to catch up with this process. The next task must deliver it."""
        old, self._surroundings = self._surroundings, mirror.Surroundings.current()
        filters = None
        if self._filters != warnings.filters:
            self._filters, filters = list(warnings.filters), mirror.pack_filters()
        is_new, self._initializer = initializer != self._initializer, initializer
        changes = self._surroundings.changes_since(old)
        return messages.Update(changes, filters, initializer if is_new else None)

    def run(
        self,
        task: messages.Task,
        listener: Listener,
        options: Options,
        timeout: float | None = None,
    ) -> list[Any]:
        """Run ``task`` on every living rank. Returns the results, or raises the root cause."""
        data = messages.encode(task)
        monitor = Monitor(self._pages, options.allow_hazards)
        self._has_failed = True
        results = self._supervise(lambda rank: data, listener, timeout or options.timeout, monitor)
        traffic = {rank: health.traffic for rank, health in self._health.items()}
        if not task.may_leave_work and (pending := monitor.conclude(traffic)):
            raise pending
        self._has_failed = False
        return results

    def clean_up(self, task: messages.Task, listener: Listener, options: Options) -> list[Any]:
        """Like ``run``, but it does not report again what follows from an earlier failure."""
        with self._lock:
            if self.closed:
                return []
            has_failed, was_spent, self.spent = self._has_failed, self.spent, True
            timeout = min(options.timeout, _BROKEN_TIMEOUT) if self.broken else None
            results = []
            try:
                results = self.run(task, listener, options, timeout)
            except (CollectiveMismatch, Deadlock, NodeLost, RankTimeout) as error:
                if not (timeout if isinstance(error, RankTimeout) else has_failed):
                    raise
            else:
                self.spent = was_spent
            self._has_failed = has_failed
            return results

    def retire_if_spoilt(self, listener: Listener, options: Options) -> None:
        """After a failure: a device error or a failed communicator would fail the next task too."""
        if self.spec.device == "cpu" or not self.is_ready():
            return
        task = messages.Task("harness.rank.soundness:check", may_leave_work=True)
        with contextlib.suppress(Exception):  # clean_up leaves the crew spent unless all goes well
            self.clean_up(task, listener, dataclasses.replace(options, timeout=_DEVICE_TIMEOUT))

    def is_ready(self) -> bool:
        """Whether the next test would find these ranks as good as new."""
        if self.closed or self.spent or self.broken:
            return False
        counters: dict[str, int] = {}
        for health in self._health.values():
            agreed = all(counters.setdefault(k, n) == n for k, n in health.counters.items())
            if not (health.reusable and agreed):
                return False
        traffic = [health.traffic for health in self._health.values() if health.traffic]
        if not is_balanced(traffic) or any(each.forgotten for each in traffic):
            return False
        self.accept_idle_deaths()
        return not self.broken

    def accept_idle_deaths(self) -> None:
        """A rank that died between tests is no fault of whichever test cleans up after it."""
        with self._lock:
            if not self.closed and self._find_deaths():
                self.broken = self._has_failed = True

    def _find_deaths(self) -> bool:
        """Whether any rank is dead. Its machine knows that sooner than its lifeline says so."""
        for key, _ in self._selector.select(0):
            if key.data[1] == "lifeline":
                key.data[0].read_lifeline()
        for host in self._site.hosts:
            living = {p.pid: p for p in self._processes if p.host is host and p.pid and not p.dead}
            for pid in host.dying(list(living)) if living else ():
                living[pid].dead = True
        return any(process.dead for process in self._processes)

    def close(self) -> None:
        with self._lock:
            if not self.closed:
                self.accept_idle_deaths()
                self._close()

    def _close(self) -> None:
        try:
            if (clean_up := self.before_close) is not None:
                self.before_close = None
                clean_up()
        finally:
            self.closed = True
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
        self, task_for: Callable[[int], bytes], listener: Listener, timeout: float, monitor: Monitor
    ) -> list[Any]:
        supervisor = Supervisor(
            self._processes, self._selector, listener, timeout, monitor, self.spec.can_hang_up
        )
        was_broken, self.broken = self.broken, True
        supervisor.run(task_for)
        self._health = supervisor.health
        self.broken = was_broken or bool(supervisor.hung_up) or any(p.dead for p in self._processes)
        error = outcomes.root_cause(
            supervisor.outcomes,
            supervisor.diagnosis,
            listener.severity,
            peers_already_lost=was_broken,
        )
        if error is None:
            return [outcome.result for outcome in supervisor.outcomes]
        self._record_failure(error, supervisor.outcomes)
        del supervisor  # pytest's plugins keep tracebacks, and with them this frame's variables
        raise error

    def _record_failure(self, error: BaseException, ends: list[outcomes.Outcome]) -> None:
        for host in self._site.hosts[: self.spec.size]:
            host.check()
        alive = (o for o in ends if not self._processes[o.rank].dead)
        stopped = {o.rank: o.failure and o.error for o in alive if o.failure or o.stopped}
        self.failed_rank = min(stopped, key=lambda r: stopped[r] is not error, default=None)
        if any(o.death and o.error is error for o in ends):  # the others are only bystanders
            self.failed_rank = None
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
