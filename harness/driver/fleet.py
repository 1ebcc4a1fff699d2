"""The crews of one program or pytest session, kept warm between uses."""

import atexit
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator

from harness import devices
from harness.driver import sharing
from harness.driver.crew import Crew
from harness.driver.hosts import Machines
from harness.driver.idle import IdleCrews
from harness.driver.launcher import START_METHODS, Launcher, Needs
from harness.driver.listener import Handler, Listener
from harness.options import Options
from harness.protocol import Task

DEFAULT_IDLE_RANKS = 16


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a fleet starts ranks, and how many it keeps warm."""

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
    """Owns the fork servers and all crews of one driver, and lends a crew out for each use."""

    def __init__(self, settings: Settings) -> None:
        # Three ways for a front end, such as the pytest plugin, to extend the ranks:
        self.helpers: Callable[[], tuple[str, ...]] = tuple  # modules to preload
        self.initializer: Callable[[], Task | None] = lambda: None  # done before a test
        self.handlers: dict[type, Handler] = {}
        self.machines = Machines()
        self.trace_folder: str | None = None  # for the ranks' logs, while a trace is wanted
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
        # One for each set of devices that ranks may see.
        self._launchers: list[Launcher] = self._lender._launchers if self._lender else []

    def _launcher(self, kind: devices.DeviceKind) -> Launcher:
        variables = kind.environment()
        with _activation:
            if not any(each.variables == variables for each in self._launchers):
                self._launchers.append(
                    Launcher(self.settings.start, self.settings.preload, variables)
                )
            return next(each for each in self._launchers if each.variables == variables)

    def reconfigure(self, settings: Settings) -> None:
        if settings != self.settings:
            self.close()
            self._adopt(settings)

    def expect(self, is_light: bool) -> None:
        """Say whether ranks without real GPUs are likely to do without Dynamo, DTensor and FSDP."""
        self._launcher(devices.named(devices.DEFAULT)).expect(
            is_light and not self.settings.preload
        )

    def warm_up(self, *modules: str) -> None:
        """Have the fork server begin its imports, and those of ``modules``."""
        self._launcher(devices.named(devices.DEFAULT)).warm_up(Needs((*self.helpers(), *modules)))

    def take(self, options: Options, listener: Listener) -> Crew:
        """A crew for the caller alone, until ``give_back``."""
        self.gpus.raise_late_error()
        world = options.world
        sharing.require_gpus(world, self.machines)
        crew = None if options.fresh else self._idle.take(world)
        if crew is not None and not crew.is_ready():
            crew.close()
            crew = None
        if crew is None:
            launcher = self._launcher(world.kind)
            if world.kind.needs_dynamo:
                launcher.expect(is_light=False)
            crew = Crew(world, launcher, self.machines, self.gpus.lease(world, self.machines))
            crew.start((*self.helpers(), *world.kind.preload), listener)
        self._busy.add(crew)
        return crew

    def give_back(self, crew: Crew) -> None:
        self._busy.discard(crew)
        if sharing.has_had_its_turn(crew) or not crew.ended_well():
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
            for launcher in () if self._lender else self._launchers:
                closing.callback(launcher.close)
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


def start_ahead(*helpers: str) -> Callable[[], None]:
    """Start the fork server of a fleet that is yet to be made. Returns what stops it if unused."""
    launcher = Launcher("fork", (), devices.named(devices.DEFAULT).environment())
    if not _active:  # or else that fleet will borrow one
        launcher.start_spare(Needs(helpers))
    return launcher.close_spare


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
