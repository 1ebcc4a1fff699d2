"""The crews of one program or pytest session, kept warm between uses."""

import atexit
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator

from harness.driver import gpus, leases
from harness.driver.crew import Crew
from harness.driver.hosts import Site
from harness.driver.launcher import START_METHODS, Launcher
from harness.driver.listener import Handler, Listener
from harness.errors import DeviceUnavailable, add_note
from harness.options import Options, WorldSpec
from harness.wire.parcels import Parcel

DEFAULT_IDLE_RANKS = 16
LEASED_KINDS = ("cuda",)
# Starting NCCL takes seconds, so ranks that are in use keep their GPUs this long, waiters or not.
TURN_SECONDS = 10.0
_REST_SECONDS = 0.25
_NEEDED_BY = {"sim": ("harness.sim.parts",)}  # imported once, before such ranks are forked


@dataclasses.dataclass(frozen=True)
class Settings:
    start: str = "fork"
    preload: tuple[str, ...] = ()
    idle_ranks: int = DEFAULT_IDLE_RANKS

    def __post_init__(self) -> None:
        if self.start not in START_METHODS:
            raise ValueError(f"the start method must be fork or spawn, not {self.start!r}.")
        for name in self.preload:
            if not (isinstance(name, str) and all(p.isidentifier() for p in name.split("."))):
                raise ValueError(f"preload takes module names such as 'my.models', not {name!r}.")
        if type(self.idle_ranks) is not int or self.idle_ranks < 0:
            raise ValueError(f"idle ranks must be a count from 0 up, not {self.idle_ranks!r}.")


class Fleet:
    def __init__(self, settings: Settings) -> None:
        # Three ways for a front end, such as the pytest plugin, to extend the ranks:
        self.helpers: Callable[[], tuple[str, ...]] = tuple  # modules to preload
        self.initializer: Callable[[], Parcel | None] = lambda: None  # called with the Runtime
        self.handlers: dict[str, Handler] = {}
        self.site = Site()
        self.waiting: leases.Waiting = contextlib.nullcontext  # around a wait for GPUs
        self._minder: threading.Thread | None = None
        self._yielding = threading.Lock()
        self._closing = threading.Event()
        self._last_return = 0.0
        self._late_errors: list[BaseException] = []
        self._lock = threading.Lock()
        self._idle: list[Crew] = []  # least recently used first
        self._busy: set[Crew] = set()
        self._pid = os.getpid()
        self._adopt(settings)

    def _adopt(self, settings: Settings) -> None:
        self.settings = settings
        # A session inside another borrows its fork server, and so skips the slow imports.
        lenders = (f for f in _active if f is not self and f._launches_like(settings))
        self._lender = next(lenders, None)
        self._launcher: Launcher = (
            self._lender._launcher if self._lender else Launcher(settings.start, settings.preload)
        )

    def reconfigure(self, settings: Settings) -> None:
        if settings != self.settings:
            self.close()
            self._adopt(settings)

    def warm_up(self) -> None:
        self._launcher.warm_up(self.helpers())

    def require(self, world: WorldSpec) -> None:
        """Raise unless every rank can have its device."""
        if world.device != "cuda":
            return
        for seat in self.site.seats(world.size):
            needed = 1 if world.share_gpu else seat.local_size
            if not seat.local_rank and (present := self.site.hosts[seat.node].gpu_count()) < needed:
                where = f" on node {seat.node}" * (seat.nodes > 1)
                raise DeviceUnavailable(
                    f"needs {needed} GPU{'s' * (needed > 1)}, {present} present{where}"
                )

    def take(self, options: Options, listener: Listener) -> Crew:
        """A crew for the caller alone, until ``give_back``."""
        self._raise_late_error()
        world = options.world
        self.require(world)
        crew = None if options.fresh else self._pop_idle(options)
        if crew is not None and not crew.is_ready():
            crew.close()
            crew = None
        if crew is None:
            crew = Crew(world, self._launcher, self.site, self._lease(world))
            crew.start((*self.helpers(), *_NEEDED_BY.get(world.device, ())), listener)
        self._busy.add(crew)
        return crew

    def _lease(self, world: WorldSpec) -> leases.Lease | None:
        if world.device not in LEASED_KINDS:
            return None
        with self._yielding:
            self._evict(lambda idle: idle.spec.device in LEASED_KINDS)  # they hold the same GPUs
        if len(self.site.hosts) > 1:  # whatever gave the job its machines also gave it their GPUs
            return None
        return leases.acquire(1 if world.share_gpu else world.size, gpus.visible(), self.waiting)

    def _mind_leases(self) -> None:
        """In a thread, since this process may be busy with other tests for a long time."""

        def should_yield(idle: Crew) -> bool:
            is_resting = time.monotonic() > self._last_return + _REST_SECONDS
            return is_resting and idle.lease is not None and idle.lease.is_wanted()

        while not self._closing.wait(_REST_SECONDS / 2):
            try:
                with self._yielding:
                    self._evict(should_yield)
            except BaseException as error:
                self._late_errors.append(error)

    def _raise_late_error(self) -> None:
        if self._late_errors:
            error = self._late_errors.pop(0)
            add_note(error, "This happened as idle ranks were stopped, to free their GPUs.")
            raise error

    def give_back(self, crew: Crew) -> None:
        self._busy.discard(crew)
        lease = crew.lease
        is_due = lease and time.monotonic() > lease.taken_at + TURN_SECONDS and lease.is_wanted()
        if is_due or not crew.is_ready():
            crew.close()
            return
        if lease is not None:
            self._last_return = time.monotonic()
            if self._minder is None:
                self._minder = threading.Thread(target=self._mind_leases, daemon=True)
                self._minder.start()
        with self._lock:
            self._idle.append(crew)
        # The newest stays whatever its size, or a run of big tests would never be warm.
        limit = self.settings.idle_ranks
        self._evict(
            lambda idle: (
                sum(each.spec.size for each in self._idle) > limit
                and (idle is not crew or limit == 0)
            )
        )

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child must leave its parent's ranks alone
            return
        if self._minder is not None:
            self._closing.set()
            self._minder.join()
            self._minder = None
            self._closing.clear()
        with contextlib.ExitStack() as closing:
            closing.callback(self._raise_late_error)
            if self._lender is None:
                closing.callback(self._launcher.close)
            for crew in (*self._idle, *self._busy):
                closing.callback(crew.close)
            self._idle.clear()
            self._busy.clear()

    def _launches_like(self, settings: Settings) -> bool:
        return (self.settings.start, self.settings.preload) == (settings.start, settings.preload)

    def _pop_idle(self, options: Options) -> Crew | None:
        with self._lock:
            for crew in reversed(self._idle):
                if crew.spec == options.world:
                    self._idle.remove(crew)
                    return crew
        return None

    def _evict(self, should_go: Callable[[Crew], bool]) -> None:
        while True:
            with self._lock:
                crew = next(filter(should_go, self._idle), None)
                if crew is None:
                    return
                self._idle.remove(crew)
            crew.close()


_active: list[Fleet] = []
_activation = threading.RLock()


def current() -> Fleet:
    with _activation:
        if not _active:
            _active.append(Fleet(Settings()))
        return _active[-1]


@contextlib.contextmanager
def activated(fleet: Fleet) -> Iterator[Fleet]:
    _active.append(fleet)
    try:
        yield fleet
    finally:
        _active.remove(fleet)
        fleet.close()


@atexit.register
def _close_all() -> None:
    while _active:
        _active.pop().close()


def _forget_in_child() -> None:
    _inherited.extend(_active)  # kept alive, because their destructors would complain
    _active.clear()


_inherited: list[Fleet] = []
os.register_at_fork(after_in_child=_forget_in_child)
