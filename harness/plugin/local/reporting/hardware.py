"""Telling the user what hardware a run has, and which tests lacked some."""

import collections
import importlib.metadata
import re
from collections.abc import Generator

import pytest

from harness import devices
from harness.driver.hosts import Machines
from harness.plugin.local.collection import marker, scanning
from harness.plugin.local.settings import Settings

_SHORTAGE = re.compile(r"needs \d+ GPUs?, \d+ present.*")
_SIMULATED = ("gpus", "simulated")


class Hardware:
    """A pytest plugin for the header, the summary and ``--harness-no-skip``."""

    def __init__(self, settings: Settings, machines: Machines) -> None:
        self._settings = settings
        self._nodes = len(machines.hosts)

    def pytest_report_header(self) -> str:
        # This run may have no test that needs torch.
        counts = {kind.name: kind.count_without_torch() for kind in devices.hardware()}
        kinds = self._settings.devices or (devices.DEFAULT, *filter(counts.get, counts))
        listed = ", ".join(f"{kind} ({devices.named(kind).backend})" for kind in kinds)
        present = sum(counts.values())
        nodes = f", {self._nodes} nodes" if self._nodes > 1 else ""
        gpus = (
            f"{present} (simulated by harness-sim)" if devices.is_under_harness_sim() else present
        )
        return f"harness: torch {_torch_version()}, devices {listed}, GPUs: {gpus}{nodes}"

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Record in the test's properties that the GPUs are simulated.

        A JUnit report outlives the terminal's output, and must not pass for a GPU run's.
        """
        if devices.is_under_harness_sim() and _SIMULATED not in item.user_properties:
            item.user_properties.append(_SIMULATED)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.skipped and not hasattr(report, "wasxfail"):
            variant = marker.variant_if_any(item, self._settings)
            if variant and variant.options.world.device in self._settings.no_skip:
                self._fail(report)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Under ``--harness-no-skip``, fail a file or folder that skips itself and may need ranks.

        One that does so, as by importorskip, never names its devices.
        """
        report = yield
        if report.skipped and self._settings.no_skip:
            files = scanning.files_at(collector.path, collector.config)
            if any(map(scanning.may_need_ranks, files)):
                self._fail(report)
        return report

    def _fail(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        option = f"--harness-no-skip={','.join(self._settings.no_skip)}"
        report.outcome, report.longrepr = (
            "failed",
            f"{_reason(report)}. {option} makes that a failure.",
        )

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        texts = [_reason(report) for report in terminalreporter.stats.get("skipped", ())]
        texts += [getattr(r, "wasxfail", "") for r in terminalreporter.stats.get("xfailed", ())]
        reasons = map(_SHORTAGE.search, texts)
        if counts := collections.Counter(found[0] for found in reasons if found):
            terminalreporter.section("skipped for lack of hardware", yellow=True)
            for reason, count in sorted(counts.items()):
                terminalreporter.line(f"{count} test{'s' * (count > 1)}: {reason}")


def _reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    return str(report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr)


def _torch_version() -> str:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"
