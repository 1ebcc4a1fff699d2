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

from harness.errors import add_note
from harness.plugin import marker
from harness.plugin.settings import Settings

_CallSpec: Any = vars(python).get("CallSpec") or vars(python)["CallSpec2"]  # its older name


class RankTestCase(TestCaseFunction):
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

    @property
    def _expects_failure(self) -> bool:
        owners = (self.cls, self.function)
        return any(getattr(owner, "__unittest_expecting_failure__", False) for owner in owners)


class TestCases:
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
def _harness_test_class(request: pytest.FixtureRequest, world: Any) -> Iterator[None]:
    """For the class cleanups that a test adds, which only its rank knows of."""
    cleanups = request.cls._class_cleanups
    yield
    _run_all(cleanups)


@pytest.fixture
def _harness_test_case(
    request: pytest.FixtureRequest, world: Any, _harness_test_class: None
) -> Iterator[None]:
    """Around a TestCase method, in each rank."""
    case: Any = request.instance
    if isinstance(case, unittest.IsolatedAsyncioTestCase):
        pytest.fail("ranks run no event loop. Derive from unittest.TestCase.", pytrace=False)

    def clean_up() -> bool:
        _run_all(case._cleanups)
        return True

    # Outside TestCase.run, its own two would swallow a cleanup's error, and skip later subtests.
    vars(case).update(world=world, doCleanups=clean_up, subTest=_subtest)
    request.addfinalizer(clean_up)
    case.setUp()
    yield
    case.tearDown()


def _run_all(cleanups: list[Any]) -> None:
    """Last first. One that fails spares no other, and one may add more."""
    errors = []
    while cleanups:
        function, args, kwargs = cleanups.pop()
        try:
            function(*args, **kwargs)
        except (Exception, pytest.fail.Exception) as error:
            errors.append(error)
    if errors:
        for other in errors[1:]:
            add_note(errors[0], f"A later cleanup also raised {other!r}.")
        raise errors[0]


@contextlib.contextmanager
def _subtest(msg: object = None, **params: object) -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except unittest.SkipTest:
        pass
    except Exception as error:
        labels = [*([] if msg is None else [str(msg)]), *(f"{k}={v!r}" for k, v in params.items())]
        add_note(error, f"In the subTest ({', '.join(labels)}).")
        raise
