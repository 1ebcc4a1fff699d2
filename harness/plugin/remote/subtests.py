"""``TestCase.subTest`` in a rank, where there is no ``TestResult`` to report each one to."""

import contextlib
from collections.abc import Iterator

import pytest

from harness.errors import PeerLeft, Severity, add_note
from harness.plugin.common import messages
from harness.plugin.common.verdicts import is_early_exit
from harness.wire import failures
from harness.wire.link import Link

__tracebackhide__ = True


class Subtests:
    """The failed subtests of one test, in one rank.

    The first failure ends the test, since its peers' next collective would only meet the wrong
    one. After a skip, or a failure that an xfail expects, the test goes on: a real one may follow.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._errors: dict[Severity, BaseException] = {}  # the first of each

    @contextlib.contextmanager
    def run(self, msg: object = None, **params: object) -> Iterator[None]:
        try:
            yield
        except PeerLeft:
            raise
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            if is_early_exit(error):
                if type(error).__module__.startswith("hypothesis."):  # it rejects the example
                    raise
                return
            labels = [*([] if msg is None else [msg]), *(f"{k}={v!r}" for k, v in params.items())]
            add_note(error, f"In the subTest ({', '.join(map(str, labels))}).")
            severity = self._link.ask(messages.IsExpectedFailure(failures.capture(error)))
            self._errors.setdefault(severity, error)
            if severity is Severity.FAILURE:
                raise

    @contextlib.contextmanager
    def reported(self) -> Iterator[None]:
        """Raise the worst failed subtest after a phase of the test.

        The test's own code may have caught the error, or skipped.
        """
        try:
            yield
        except BaseException as error:
            if not (Severity.FAILURE in self._errors or (self._errors and is_early_exit(error))):
                self._errors.clear()
                raise
        if self._errors:
            worst = self._errors[max(self._errors)]
            self._errors.clear()
            raise worst
