"""Run a function on real ranks, with or without pytest."""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from harness import seeds
from harness.driver import fleet
from harness.driver.crew import Crew
from harness.driver.listener import Listener
from harness.errors import HarnessError, PicklingError
from harness.options import DEFAULT_WORLD_SIZE, Options, parse_options
from harness.protocol import CallFunction, RunTask
from harness.wire.parcels import Parcel, pack, pack_for_all_ranks

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from harness.options import GivenOptions

__all__ = ["RankPool", "configure", "run"]

Result = TypeVar("Result")
_ADVICE = "Build it inside the function, which runs on the ranks."


def run(
    fn: Callable[..., Result],
    *args: object,
    world_size: int = DEFAULT_WORLD_SIZE,
    kwargs: Mapping[str, object] | None = None,
    **options: "Unpack[GivenOptions]",
) -> list[Result]:
    """Call ``fn(world, *args, **kwargs)`` on each rank and return the results in rank order.

    ``fn`` may be a closure or a lambda. If a rank fails, its exception is raised here, with its
    own type and traceback. The ranks stay warm for the next call. The options are the
    ``ranks`` marker's, with one ``device``.
    """
    __tracebackhide__ = True
    pool = RankPool(world_size, **options)
    try:
        return pool.run(fn, *args, kwargs=kwargs)
    finally:
        pool._booking.release()


class Booking:
    """One caller's hold on a crew, in the driver: a ``RankPool``'s, or a marked test's.

    It is the one life cycle of a crew: taken from the fleet, replaced once it is unfit, given back.
    """

    def __init__(self, owner: fleet.Fleet, options: Options) -> None:
        self.crew: Crew | None = None
        self._fleet = owner
        self._options = options

    def ready_crew(self, listener: Listener, fresh: bool | None = None) -> Crew:
        """The crew that it holds, or another if that could not serve a new test."""
        if self.crew is not None and not self.crew.is_ready():
            self.release()
        if self.crew is None:
            options = self._options
            if fresh is not None:
                options = dataclasses.replace(options, fresh=fresh)
            self.crew = self._fleet.take(options, listener)
        return self.crew

    def run(self, order: RunTask, listener: Listener, timeout: float | None = None) -> list[Any]:
        __tracebackhide__ = True
        assert self.crew is not None
        if self._options.fresh:
            self.crew.retire()
        options = self._options
        if (folder := self._fleet.trace_folder) is not None:
            options = dataclasses.replace(options, trace_folder=folder)
        return self.crew.run(order, listener, options, timeout, self._fleet.initializer())

    def retire(self) -> None:
        """Its ranks will be stopped when they are given back."""
        if self.crew is not None:
            self.crew.retire()

    def release(self) -> None:
        crew, self.crew = self.crew, None
        if crew is not None:
            self._fleet.give_back(crew)


class RankPool:
    """Ranks that are yours alone until the ``with`` block ends. It takes the options of ``run``.

    They start on entry and are replaced after a failure, so the pool stays usable.
    """

    def __init__(
        self, world_size: int = DEFAULT_WORLD_SIZE, **options: "Unpack[GivenOptions]"
    ) -> None:
        self._options: Options = parse_options(world_size, options)
        self._fleet = fleet.current()
        self._booking = Booking(self._fleet, self._options)
        self._closed = False
        self._calls = 0

    def __enter__(self) -> "RankPool":
        self._make_ready(fresh=True)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def run(
        self, fn: Callable[..., Result], *args: object, kwargs: Mapping[str, object] | None = None
    ) -> list[Result]:
        """Call ``fn(world, *args, **kwargs)`` on each rank; return the results in rank order."""
        __tracebackhide__ = True
        if not callable(fn):
            raise TypeError(f"the first argument must be a function that takes world, not {fn!r}.")
        name = getattr(fn, "__qualname__", type(fn).__qualname__)
        function = pack_for_all_ranks(
            fn, f"the function {name}", "It holds the value in a closure or a global."
        )
        arguments = _pack_arguments(args, dict(kwargs or {}))
        self._make_ready()
        self._calls += 1
        task = CallFunction(seeds.derive(name, self._calls), self._options, function, arguments)
        results = self._booking.run(RunTask(task), self._listener())
        return [result.open() for result in results]

    def close(self) -> None:
        """Stop the ranks. Leaving the ``with`` block does this."""
        self._closed = True
        self._booking.retire()
        self._booking.release()

    def _listener(self) -> Listener:
        return Listener(handlers=self._fleet.handlers)

    def _make_ready(self, fresh: bool | None = None) -> None:
        if self._closed:
            raise HarnessError("this RankPool is closed. Use it inside its with block.")
        while _has_stale_modules(self._booking.ready_crew(self._listener(), fresh)):
            self._booking.retire()


def configure(
    *,
    start: str | None = None,
    preload: Iterable[str] | None = None,
    idle_ranks: int | None = None,
) -> None:
    """Set how ranks start, as the ``--harness-`` options of the same names do under pytest.

    ``start`` is ``"fork"`` or ``"spawn"``. ``preload`` names modules to import once, before ranks
    are forked. ``idle_ranks`` caps the ranks kept warm. A change stops the ranks that exist.
    """
    if preload is not None:
        preload = (preload,) if isinstance(preload, str) else tuple(preload)
    given: dict[str, Any] = {"start": start, "preload": preload, "idle_ranks": idle_ranks}
    changes = {name: value for name, value in given.items() if value is not None}
    fleet.current().reconfigure(dataclasses.replace(fleet.current().settings, **changes))


def _pack_arguments(args: tuple[object, ...], kwargs: dict[str, object]) -> Parcel:
    try:
        return pack_for_all_ranks(
            (args, kwargs), "an argument"
        )  # together, so that parts stay shared
    except PicklingError:
        for position, value in enumerate(args, start=1):
            pack(value, f"argument {position} (a {type(value).__name__})", _ADVICE)
        for name, value in kwargs.items():
            pack(value, f"argument {name!r} (a {type(value).__name__})", _ADVICE)
        raise


_modules_seen: weakref.WeakKeyDictionary[Crew, dict[str, object]] = weakref.WeakKeyDictionary()


def _has_stale_modules(crew: Crew) -> bool:
    """Whether a module was reloaded, as in a notebook, since these ranks may have imported it."""
    specs = {
        name: vars(module).get("__spec__")
        for name, module in list(sys.modules.items())
        if type(module) is type(sys) and not name.startswith(("torch.", "sympy.", "numpy."))
    }
    seen = _modules_seen.setdefault(crew, {})
    return any(seen.setdefault(name, spec) is not spec for name, spec in specs.items())
