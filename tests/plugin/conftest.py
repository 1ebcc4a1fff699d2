import collections
import dataclasses

import pytest

import harness


@dataclasses.dataclass
class Verdict:
    """What pytest reported for one test."""

    outcomes: list = dataclasses.field(default_factory=list)
    warnings: list = dataclasses.field(default_factory=list)
    text: str = ""

    @property
    def worst(self):
        order = ["failed", "error", "xfailed", "skipped", "passed"]
        return min(self.outcomes, key=order.index)


class _Recorder:
    def __init__(self):
        self.verdicts = collections.defaultdict(Verdict)

    def _of(self, node_id):
        return self.verdicts[node_id.partition("::")[2].replace("[cpu-ws2]", "")]

    def pytest_runtest_logreport(self, report):
        outcome = report.outcome
        if report.failed and report.when != "call":
            outcome = "error"
        elif report.skipped and hasattr(report, "wasxfail"):
            outcome = "xfailed"
        self._of(report.nodeid).outcomes.append(outcome)
        self._of(report.nodeid).text += report.longreprtext

    def pytest_warning_recorded(self, warning_message, nodeid):
        if issubclass(warning_message.category, harness.HarnessWarning):
            self._of(nodeid).warnings.append(str(warning_message.message))


@pytest.fixture
def verdicts(suite):
    """Run a test file, and return each test's verdict by its name."""

    def run(source, *arguments):
        recorder = _Recorder()
        suite(source, "-W", "always::harness.HarnessWarning", *arguments, plugins=[recorder])
        assert recorder.verdicts
        return dict(recorder.verdicts)

    return run
