"""The crews of one program or pytest session, kept warm between uses."""

import atexit
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator

from harness.driver import sharing
from harness.driver.crew import Crew
from harness.driver.hosts import Site
from harness.driver.idle import IdleCrews
from harness.driver.launcher import START_METHODS, Launcher
from harness.driver.listener import Handler, Listener
from harness.options import Options
from harness.wire.parcels import Parcel

DEFAULT_IDLE_RANKS = 16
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
    _launcher: Launcher  # for cpu and sim ranks
    _gpu_launcher: Launcher

    def __init__(self, settings: Settings) -> None:
        # Three ways for a front end, such as the pytest plugin, to extend the ranks:
        self.helpers: Callable[[], tuple[str, ...]] = tuple  # modules to preload
        self.initializer: Callable[[], Parcel | None] = lambda: None  # called with the Runtime
        self.handlers: dict[str, Handler] = {}
        self.site = Site()
        self._idle = IdleCrews()
        self.gpus = sharing.GpuSharing(self._idle)
        self._busy: set[Crew] = set()
        self._pid = os.getpid()
        self._adopt(settings)

    def _adopt(self, settings: Settings) -> None:
        self.settings = settings
        # A session inside another borrows its fork server, and so skips the slow imports.
        lenders = (f for f in _active if f is not self and f._launches_like(settings))
        self._lender = next(lenders, None)
        own = (Launcher(settings.start, settings.preload, sees) for sees in (False, True))
        launchers = (self._lender._launcher, self._lender._gpu_launcher) if self._lender else own
        self._launcher, self._gpu_launcher = launchers

    def reconfigure(self, settings: Settings) -> None:
        if settings != self.settings:
            self.close()
            self._adopt(settings)

    def warm_up(self, *modules: str) -> None:
        """Have the fork server begin its imports, and those of ``modules``."""
        self._launcher.warm_up((*self.helpers(), *modules))

    def take(self, options: Options, listener: Listener) -> Crew:
        """A crew for the caller alone, until ``give_back``."""
        self.gpus.raise_late_error()
        world = options.world
        sharing.require_gpus(world, self.site)
        crew = None if options.fresh else self._idle.take(world)
        if crew is not None and not crew.is_ready():
            crew.close()
            crew = None
        if crew is None:
            launcher = self._gpu_launcher if world.device == "cuda" else self._launcher
            crew = Crew(world, launcher, self.site, self.gpus.lease(world, self.site))
            crew.start((*self.helpers(), *_NEEDED_BY.get(world.device, ())), listener)
        self._busy.add(crew)
        return crew

    def give_back(self, crew: Crew) -> None:
        self._busy.discard(crew)
        if sharing.has_had_its_turn(crew) or not crew.is_ready():
            crew.close()
            return
        if crew.lease is not None:
            self.gpus.watch_for_waiters()
        self._idle.add(crew, self.settings.idle_ranks)

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child must leave its parent's ranks alone
            return
        self.gpus.stop_watching()
        with contextlib.ExitStack() as closing:
            closing.callback(self.gpus.raise_late_error)
            if self._lender is None:
                closing.callback(self._launcher.close)
                closing.callback(self._gpu_launcher.close)
            for crew in (*self._idle.take_all(), *self._busy):
                closing.callback(crew.close)
            self._busy.clear()

    def _launches_like(self, settings: Settings) -> bool:
        return (self.settings.start, self.settings.preload) == (settings.start, settings.preload)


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
