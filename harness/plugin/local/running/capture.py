"""The ranks' output and log records, as sections of pytest's reports."""

import pytest

from harness.driver.output import KeptOutput, LiveOutput, Output
from harness.plugin.common.messages import Logged


class Capture:
    """Keeps the running test's output, in the pytest process. The session's state owns it."""

    def __init__(self, config: pytest.Config) -> None:
        self._kept = KeptOutput()
        is_live = config.getoption("capture", "no") in ("no", "tee-sys")
        self.output: Output = LiveOutput() if is_live else self._kept

    def log(self, rank: int, told: Logged) -> None:
        self._kept.write(rank, "log", f"{told.line}\n".encode(errors="replace"))

    def attach(self, item: pytest.Item, when: str) -> None:
        for (rank, stream), text in self._kept.take().items():
            item.add_report_section(when, f"{stream} rank {rank}", text)
