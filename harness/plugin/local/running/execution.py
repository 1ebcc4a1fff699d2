"""One marked test, from the driver's side: its set-up, its call and its teardown on a crew."""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any

import pytest

from harness import seeds
from harness._util import PACKAGE_ROOT
from harness.driver.crew import Crew, State
from harness.driver.listener import Handlers
from harness.errors import HarnessWarning
from harness.options import Options
from harness.plugin.common import messages, plans
from harness.plugin.common.finalizers import run_finalizers
from harness.plugin.common.reach import Attribute
from harness.plugin.local.arguments.copies import CopyWatch
from harness.plugin.local.arguments.packing import Packer
from harness.plugin.local.fixtures.driver_fixtures import missed_effects
from harness.plugin.local.fixtures.placement import FixturePlacement, RankFixture
from harness.plugin.local.running.state import SessionState
from harness.protocol import RunTask, Task
from harness.spawn import Booking
from harness.wire import frames
from harness.wire.parcels import Parcel, pack

__tracebackhide__ = True

EXAMPLES = pytest.StashKey[list[str]]()  # that Hypothesis reported, as --harness-example takes them


class RankTest:
    """One marked test in the pytest process, from its set-up until its crew is given back."""

    def __init__(
        self,
        item: pytest.Function,
        options: Options,
        seed: int,
        state: SessionState,
        placement: FixturePlacement,
    ) -> None:
        self.item = item
        self.options = options
        self.placement = placement
        self.booking = Booking(state.fleet, options)
        self.seed = seed
        self.was_called = False
        self.copies = CopyWatch(item)
        self._state = state
        self._sent_attributes: set[Attribute] = set()
        self._was_planned = False
        self._warnings: list[str] = []
        self._unsent_plan: plans.Test | None = None
        self._needs_ending = False
        self._has_finalizers = "request" in self.argument_names
        # What the ranks call: the test, less ``@given``.
        handle = getattr(item.function, "hypothesis", None)
        self.body: Callable[..., Any] = handle.inner_test if handle else item.function

    @property
    def crew(self) -> Crew | None:
        return self.booking.crew

    def set_up(self) -> None:
        """Take a crew, and build there the fixtures that pytest has just set up in name only."""
        crew = self.booking.ready_crew(self._state.listener())
        packer = Packer(crew, self._state.proxies)
        values = {**self.item.funcargs, **self.placement.twins}
        packer.add_fixtures(v for v in values.values() if isinstance(v, RankFixture))
        plan = self._plan(crew, packer, values)
        if not packer.fixtures:
            self._unsent_plan = plan  # it rides with the call, which saves a round trip
            return
        self._needs_ending = True
        self._has_finalizers |= any(fixture.scope == "function" for fixture in packer.fixtures)
        self._state.hand_over(crew, packer.fixtures, self.options)
        self._run(plans.SetUp(plan))
        for fixture in packer.fixtures:
            fixture.built_on.add(crew)

    def call(self) -> None:
        """Run the body once."""
        self.call_with(None, ends_here=not self._has_finalizers)

    def call_with(
        self,
        example: plans.Example | None,
        *,
        ends_here: bool = False,
        handlers: Handlers | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        plan, self._unsent_plan = self._unsent_plan, None
        self._needs_ending = not ends_here
        self.was_called = True
        show_locals = example is None or example.take_notes
        return self._run(plans.Call(plan, example, ends_here), handlers, timeout, show_locals)

    def _run(
        self,
        task: Task,
        handlers: Handlers | None = None,
        timeout: float | None = None,
        show_locals: bool = True,
    ) -> list[Any]:
        handlers = {messages.GetFixture: self._serve_fixture, **(handlers or {})}
        listener = self._state.listener(handlers, self.crew, self.options)
        order = RunTask(task, None, show_locals, self.item.config.getoption("usepdb", False))
        try:
            return self.booking.run(order, listener, timeout)
        except Exception as error:
            if not _reaches_a_rank(error):
                error.__traceback__ = self._traceback_at_definition()
            raise

    def end_early(self) -> None:
        """End the test now if no fixture is left to tear down.

        What ending it finds then belongs to the call.
        """
        if self.crew is not None and self._needs_ending and not self._has_finalizers:
            self._needs_ending = False
            self._state.finalize(self.crew, plans.End(), self.options)

    def replace_crew(self) -> None:
        """Go on with new ranks and new fixtures, in the middle of the test."""
        self.booking.retire()
        self.finish()
        self.set_up()

    def retire_if_spoilt(self) -> None:
        if self.crew is not None:
            self.crew.retire_if_spoilt(self._state.listener(), self.options)

    def run_finalizers(self) -> None:
        if self.crew is not None and self._needs_ending:
            self._state.finalize(self.crew, plans.TearDown(None), self.options)

    def finish(self) -> None:
        if (crew := self.crew) is None:
            return
        steps: list[Callable[[], object]] = [self.booking.release]
        # Fresh ranks retire though all went well, and their test is still checked for leaks.
        is_sound = crew.state is State.READY or (self.options.fresh and not crew.failed)
        if self._needs_ending and (is_sound or self._has_finalizers or self.copies.is_watching):
            task = plans.End() if is_sound else plans.Abandon()
            steps.append(functools.partial(self._state.finalize, crew, task, self.options))
        self._unsent_plan, self._needs_ending = None, False
        run_finalizers(steps)

    def note_missed_effects(self) -> None:
        fixtures = self._state.driver_fixtures.unsettled() if self._was_planned else []
        self._warnings += missed_effects(fixtures, self._sent_attributes)

    def give_warnings(self) -> None:
        """Give the test's warnings.

        This comes at the very end, so that a filter which makes them errors cannot hide the
        verdict.
        """
        for message in (*self._warnings, *self.copies.messages):
            self.item.warn(HarnessWarning(message))

    @property
    def argument_names(self) -> Iterable[str]:
        return self.item._fixtureinfo.argnames

    def _plan(self, crew: Crew, packer: Packer, values: dict[str, object]) -> plans.Test:
        item, self._was_planned = self.item, True
        wanted = {name: packer.argument(name, values[name]) for name in self.argument_names}
        attributes: list[tuple[plans.Sent | None, str, plans.Sent]] = [
            (None, name, packer.send_if_possible(f"the attribute self.{name}", value))
            for name, value in getattr(item.instance, "__dict__", {}).items()
        ]
        self._sent_attributes = {
            *self._state.driver_fixtures.attributes_for(item),
            *self.copies.own_globals(packer),
        }
        for attribute in sorted(self._sent_attributes, key=str):
            owner, name = attribute
            value = packer.send_if_possible(str(attribute), vars(owner)[name])
            attributes.append((packer.send(str(attribute), owner), name, value))
        self.copies.forget_values()
        built = [v for v in values.values() if isinstance(v, RankFixture) and crew in v.built_on]
        delivery = self._deliver(packer, wanted, built)
        node = self._state.proxies.register(item)
        return plans.Test(
            item.nodeid,
            node,
            self.seed,
            self.options,
            self._definition,
            delivery,
            attributes,
        )

    @functools.cached_property
    def _definition(self) -> Parcel:
        """Pack the test's function.

        It is cached, since Hypothesis's bridge hides the body by the time ranks are replaced.
        """
        item = self.item
        bound_to = getattr(item.obj, "__self__", None)
        binding = None if bound_to is None else "cls" if isinstance(bound_to, type) else "self"
        return pack(
            (item.module, item.cls, item.originalname, self.body, binding), f"the test {item.name}"
        )

    def _deliver(
        self, packer: Packer, wanted: dict[str, plans.Argument], built_earlier: list[RankFixture]
    ) -> plans.Delivery:
        unsettled = self._state.driver_fixtures.unsettled()
        self.copies.add_watches(packer, unsettled, built_earlier)
        delivery = packer.finish(wanted)
        self.copies.add_losses(packer.losses.suspects)
        return delivery

    def _serve_fixture(self, rank: int, asked: messages.GetFixture) -> plans.Delivery:
        """Answer ``request.getfixturevalue`` in a rank."""
        assert self.crew is not None
        name = asked.name
        try:
            value = self.item._request.getfixturevalue(name)
        except pytest.FixtureLookupError:
            raise LookupError(f"fixture {name!r} not found") from None
        packer = Packer(self.crew, self._state.proxies)
        wanted = {name: packer.argument(name, self.placement.twins.get(name, value))}
        self._state.hand_over(self.crew, packer.fixtures, self.options)
        return self._deliver(packer, wanted, [])

    def _traceback_at_definition(self) -> TracebackType | None:
        """Make a traceback at the test's heading.

        For an error of the driver's own, that reads better than our frames.
        """
        code = getattr(inspect.unwrap(self.body), "__code__", None)
        if code is None:
            return None
        line = code.co_firstlineno
        return frames.rebuild([frames.Frame(code.co_filename, code.co_name, line, line)])


def plain_id(item: pytest.Item) -> str:
    """Return the test's id, less the group that xdist's --dist=loadgroup appends."""
    is_grouped = item.nodeid.rfind("@") > max(item.nodeid.rfind("]"), item.nodeid.rfind("::"))
    return item.nodeid.rpartition("@")[0] if is_grouped else item.nodeid


def seed_of(item: pytest.Item, chosen: int | None) -> int:
    return seeds.derive(plain_id(item)) if chosen is None else chosen


def _reaches_a_rank(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith(PACKAGE_ROOT):
        entry = entry.tb_next
    return entry is not None
