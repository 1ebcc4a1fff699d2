"""Accepting expecttest's inline snapshots through one writer.

expecttest keeps its edit history per process, so ranks and xdist workers only report what they
saw. It rides on the test reports to the main process, which edits the files when the run ends.
"""

import contextlib
import io
from collections.abc import Generator
from typing import Any, NamedTuple

import pytest

from harness._util.text import indent
from harness.plugin.common.messages import SnapshotSeen

_ATTRIBUTE = "harness_snapshots"


class ObservedSnapshot(NamedTuple):
    filename: str
    line: int
    actual: str
    is_new: bool
    witness: str


class SnapshotWriter:
    """A pytest plugin that writes the snapshots. In xdist's workers it only passes them on."""

    def __init__(self) -> None:
        self._unreported: list[ObservedSnapshot] = []
        self._first: dict[tuple[str, int], tuple[str, ObservedSnapshot]] = {}
        self._disputed: set[tuple[str, int]] = set()
        self._messages: list[str] = []
        self._patches = pytest.MonkeyPatch()

    def hear(self, rank: int, seen: SnapshotSeen) -> None:
        self._unreported.append(
            ObservedSnapshot(seen.filename, seen.line, seen.actual, seen.is_new, f"rank {rank}")
        )

    def take_over_from_expecttest(self) -> None:
        """Put off expecttest's edits until the run ends.

        Unmarked tests wait too: a file edited mid-run would shift lines under new ranks.
        """
        import expecttest

        def postpone(pos: Any, actual: str, debug_suffix: str) -> None:
            self._unreported.append(
                ObservedSnapshot(pos.filename, pos.lineno, actual, True, "the test")
            )

        self._patches.setattr(expecttest, "_accept_output", postpone)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._unreported:
            setattr(report, _ATTRIBUTE, [tuple(each) for each in dict.fromkeys(self._unreported)])
            self._unreported.clear()
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        for sighting in map(ObservedSnapshot._make, getattr(report, _ATTRIBUTE, ())):
            place = sighting.filename, sighting.line
            test, first = self._first.setdefault(place, (report.nodeid, sighting))
            if first.actual != sighting.actual:
                self._disputed.add(place)
                if not report.failed:
                    vars(report).pop("wasxfail", None)
                    report.outcome = "failed"
                    report.longrepr = _describe_dispute(test, first, report.nodeid, sighting)
        return (yield)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._patches.undo()
        if hasattr(session.config, "workerinput"):
            return
        # From the bottom up, so that no edit moves a line that is still to come.
        for place, (_, sighting) in sorted(self._first.items(), reverse=True):
            if sighting.is_new and place not in self._disputed and not self._write(sighting):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for message in reversed(self._messages):
            terminalreporter.write_line(message)

    def pytest_unconfigure(self) -> None:
        self._patches.undo()

    def _write(self, sighting: ObservedSnapshot) -> bool:
        import expecttest

        position = expecttest.PositionInfo(sighting.filename, sighting.line)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                expecttest._accept_output(position, sighting.actual, "")
        except (AssertionError, OSError) as error:
            self._messages.append(f"Could not accept the snapshot at {position}: {error}")
            return False
        self._messages.append(f"Accepted a new snapshot at {position}")
        return True


def _describe_dispute(
    first_test: str, first: ObservedSnapshot, test: str, second: ObservedSnapshot
) -> str:
    return (
        f"The snapshot at {first.filename}:{first.line} was not accepted, because its callers "
        f"disagree.\nIn {first_test}, {first.witness} has:\n{indent(first.actual)}\n"
        f"In {test}, {second.witness} has:\n{indent(second.actual)}\n"
        "One snapshot holds one text. Snapshot world.gather(text), or give each case its own."
    )
