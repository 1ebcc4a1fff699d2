"""What the marked tests of one session share, and the teardown of fixtures that ranks hold."""

import functools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

from harness.driver.crew import Crew
from harness.driver.fleet import Fleet
from harness.driver.listener import Handler, Handlers, Listener
from harness.options import Options
from harness.plugin.common import messages, plans, verdicts
from harness.plugin.common.finalizers import raise_all
from harness.plugin.local.arguments.proxies import ProxyTable
from harness.plugin.local.fixtures.driver_fixtures import DriverFixtures
from harness.plugin.local.fixtures.placement import NO_PARAM, RankFixture
from harness.plugin.local.running.capture import Capture
from harness.protocol import Task

if TYPE_CHECKING:
    from harness.plugin.local.running.execution import RankTest

__tracebackhide__ = True


class SessionState:
    """The crews, the running test and the fixtures of one session, in the pytest process."""

    def __init__(self, fleet: Fleet, proxies: ProxyTable, capture: Capture) -> None:
        self.fleet = fleet
        self.proxies = proxies
        self.capture = capture
        self.test: RankTest | None = None
        self.driver_fixtures = DriverFixtures()
        self._begun: weakref.WeakKeyDictionary[Crew, list[RankFixture]] = (
            weakref.WeakKeyDictionary()
        )
        self._finalizers_of: dict[int, RankFixture] = {}  # by the number of a proxied node

    def listener(
        self,
        handlers: Handlers | None = None,
        crew: Crew | None = None,
        options: Options | None = None,
    ) -> Listener:
        severity = functools.partial(verdicts.severity, self.test.item if self.test else None)
        own: dict[type, Handler] = {
            messages.IsExpectedFailure: lambda _, asked: severity(asked.failure.rebuild())
        }
        # Without a test, these could only be of one that has been reported already.
        own[messages.CopiesChanged] = self.test.copies.hear if self.test else lambda *_: None
        if crew is not None and options is not None:
            own[messages.AddFinalizer] = functools.partial(self._serve_finalizer, crew, options)
        return Listener(
            self.capture.output, {**self.fleet.handlers, **own, **(handlers or {})}, severity
        )

    def hand_over(self, crew: Crew, fixtures: Iterable[RankFixture], options: Options) -> None:
        """Have the crew tear these fixtures down, when pytest does or before it stops."""
        for fixture in fixtures:
            if crew not in fixture.begun_on:
                fixture.begun_on.add(crew)
                self._begun.setdefault(crew, []).append(fixture)
        crew.before_close = functools.partial(self._tear_down_early, crew, options)

    def tear_down(self, fixture: RankFixture, options: Options) -> None:
        """Tear a fixture down on each crew that built it. One's error spares no other."""
        for crew in list(fixture.begun_on):
            if self.test is None or crew is not self.test.crew:
                crew.accept_idle_deaths()
            self._tear_down_on(crew, fixture, options)
        # Each crew that built it is likely to fail alike.
        errors = {(type(error), str(error)): error for error in fixture.late_errors}
        fixture.late_errors.clear()
        raise_all([*errors.values()])

    def finalize(self, crew: Crew, task: Task, options: Options) -> None:
        crew.clean_up(task, self.listener(None, crew, options), options)

    def _tear_down_early(self, crew: Crew, options: Options) -> None:
        """Tear down the fixtures of a crew that is about to stop.

        Errors wait for the fixture's turn. The running test's xfail must not excuse them.
        """
        while fixtures := self._begun.get(crew):
            self._tear_down_on(crew, fixtures[-1], options)

    def _tear_down_on(self, crew: Crew, fixture: RankFixture, options: Options) -> None:
        if fixture not in self._begun.get(crew, ()):
            return
        self._begun[crew].remove(fixture)
        try:
            self.finalize(crew, plans.TearDown(fixture.key), options)
        except (KeyboardInterrupt, pytest.exit.Exception):
            raise
        except BaseException as error:
            fixture.late_errors.append(error)

    def _serve_finalizer(
        self, crew: Crew, options: Options, rank: int, asked: messages.AddFinalizer
    ) -> int:
        """Register a rank's finalizer for a wider node, or the config.

        It is kept like a fixture's.
        """
        if (number := asked.number) not in self._finalizers_of:
            owner = self.proxies.original(number)
            add = owner.add_cleanup if isinstance(owner, pytest.Config) else owner.addfinalizer
            add(lambda: self.tear_down(self._finalizers_of.pop(number), options))
            self._finalizers_of[number] = RankFixture(
                "finalizers", "", None, {}, NO_PARAM, owner, 0
            )
        self.hand_over(crew, [self._finalizers_of[number]], options)
        return self._finalizers_of[number].key
