"""The marker on ``unittest.TestCase`` methods, which pytest itself never parametrizes."""

import contextlib
import unittest
from collections.abc import Generator, Iterator
from typing import Any

import pytest
from _pytest import python
from _pytest.scope import Scope
from _pytest.skipping import xfailed_key
from _pytest.unittest import TestCaseFunction

from harness.errors import HarnessWarning
from harness.plugin.common.finalizers import run_finalizers
from harness.plugin.local.collection import marker
from harness.plugin.local.settings import Settings

_CallSpec: Any = vars(python).get("CallSpec") or vars(python)["CallSpec2"]  # its older name
_RUNNER_METHODS = (
    *("__call__", "run", "doCleanups", "subTest"),
    *("_callSetUp", "_callTestMethod", "_callTearDown", "_callCleanup"),
)


class RankTestCase(TestCaseFunction):
    """One method of a ``TestCase`` in one world, as pytest's item."""

    def _getinstance(self) -> Any:
        assert self.cls is not None
        return self.cls(self.originalname)

    def runtest(self) -> None:
        if self._expects_failure:
            # Only now, since an error in setUp is not the failure that was expected.
            self.add_marker(pytest.mark.xfail(reason="expected failure", strict=True))
        self.ihook.pytest_pyfunc_call(pyfuncitem=self)

    def teardown(self) -> None:
        if self._expects_failure:  # and neither is an error in tearDown
            self.stash[xfailed_key] = None
        super().teardown()
        self._warn_of_overrides()

    def _warn_of_overrides(self) -> None:
        assert self.cls is not None
        for name in _RUNNER_METHODS:
            owner = next(base for base in self.cls.__mro__ if name in vars(base))
            if not owner.__module__.startswith("unittest."):
                message = (
                    f"{owner.__name__}.{name} is overridden, and ranks do not call it: they call "
                    "setUp, the test and tearDown themselves. Move what it does to setUp, or to an "
                    "autouse fixture marked @harness.on_ranks."
                )
                self.warn(HarnessWarning(message))

    @property
    def _expects_failure(self) -> bool:
        owners = (self.cls, self.function)
        return any(getattr(owner, "__unittest_expecting_failure__", False) for owner in owners)


class TestCases:
    """A pytest plugin that collects one item for each world."""

    __test__ = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if any(type(item) is TestCaseFunction for item in report.result):
            report.result[:] = [each for item in report.result for each in self._by_world(item)]
        return report

    def _by_world(self, item: Any) -> list[Any]:
        variants = []
        if type(item) is TestCaseFunction:
            with contextlib.suppress(TypeError, ValueError):  # reported at set-up
                variants = marker.variants(item, self._settings)
        return [_in_world(item, variant) for variant in variants] or [item]


def _in_world(item: TestCaseFunction, variant: marker.Variant) -> RankTestCase:
    name = f"{item.name}[{variant.id}]"
    call = _CallSpec(
        params={marker.PARAMETER: variant},
        _arg2scope={marker.PARAMETER: Scope.Function},
        _idlist=[variant.id],
    )
    copy = RankTestCase.from_parent(item.parent, name=name, originalname=item.name, callspec=call)
    copy.fixturenames = [*copy.fixturenames, "_harness_test_case"]
    for owner in (item.cls, item.function):
        if getattr(owner, "__unittest_skip__", False):
            copy.add_marker(pytest.mark.skip(getattr(owner, "__unittest_skip_why__", "")))
    return copy


@pytest.fixture(scope="class")
def _harness_test_class(request: pytest.FixtureRequest, world: object) -> Iterator[None]:
    """Run the class cleanups that a test adds, which only its rank knows of."""
    cleanups = request.cls._class_cleanups
    yield
    _run_cleanups(cleanups)


@pytest.fixture
def _harness_test_case(
    request: pytest.FixtureRequest, world: object, _harness_test_class: None
) -> Iterator[None]:
    """Run a TestCase method's set-up, teardown and cleanups, in each rank."""
    case: Any = request.instance
    if isinstance(case, unittest.IsolatedAsyncioTestCase):
        pytest.fail("ranks run no event loop. Derive from unittest.TestCase.", pytrace=False)

    def clean_up() -> bool:
        _run_cleanups(case._cleanups)
        return True

    # Outside TestCase.run, its own doCleanups would swallow a cleanup's error.
    vars(case).update(world=world, doCleanups=clean_up)
    request.addfinalizer(clean_up)
    case.setUp()
    yield
    case.tearDown()


def _run_cleanups(cleanups: list[Any]) -> None:
    """Run unittest's cleanups, whose entries are ``(function, args, kwargs)``."""
    run_finalizers(cleanups, call=lambda entry: entry[0](*entry[1], **entry[2]))
