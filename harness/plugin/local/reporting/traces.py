"""``--harness-trace``: a Chrome trace of each test that uses ranks."""

import hashlib
import os
import re
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from harness.driver.fleet import Fleet
from harness.plugin.local.running.execution import plain_id
from harness.tracing import chrome
from harness.tracing.records import Fault, now

_LONGEST_NAME = 120


class Traces:
    """A pytest plugin that writes each test's trace, last, so that it has the teardown too."""

    def __init__(self, folder: Path, fleet: Fleet) -> None:
        if len(fleet.machines.hosts) > 1:
            raise pytest.UsageError(
                "--harness-trace needs all ranks on one machine, whose clock they share. Run the "
                "test on one, with device='simcuda' if that has too few GPUs."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise pytest.UsageError(
                f"--harness-trace: cannot write to the folder {folder} ({error.strerror}). Name a "
                "folder, which gets one file for each test."
            ) from None
        self._folder, self._fleet = folder, fleet
        self._verdicts: list[Fault] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._verdicts = []
        with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as logs:
            self._fleet.trace_folder = logs
            try:
                return (yield)
            finally:  # also at Ctrl-C, which is how a test that hangs may end
                self._fleet.trace_folder = None
                if os.listdir(logs):
                    self._write(item, logs)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        logs = self._fleet.trace_folder
        if report.failed and logs is not None and os.listdir(logs):
            if (raised := call.excinfo) is not None:
                self._verdicts.append(Fault(now(), raised.typename, raised.exconly()))
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("trace", str(self._path(item)))  # type: ignore[union-attr]
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.write_sep("-", f"traces for Perfetto: {self._folder}")

    def _write(self, item: pytest.Item, logs: str) -> None:
        try:
            chrome.write(self._path(item), logs, self._verdicts)
        except OSError as error:
            item.warn(pytest.PytestWarning(f"its trace could not be written: {error}"))

    def _path(self, item: pytest.Item) -> Path:
        """Name a test's trace file.

        The hash tells apart ids that differ only in what a file's name cannot have.
        """
        name = plain_id(item)
        digest = hashlib.blake2b(ascii(name).encode(), digest_size=4).hexdigest()
        words = "-".join(re.findall(r"[\w.]+", name, re.ASCII))[-_LONGEST_NAME:].lstrip(".-")
        return self._folder / f"{words}-{digest}.json"
