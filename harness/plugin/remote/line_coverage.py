"""Measuring the lines that a rank runs, for the pytest process."""

from typing import Any

from harness.plugin.common import messages
from harness.rank.runtime import Runtime
from harness.wire.parcels import Parcel


def start(runtime: Runtime, config: Parcel) -> None:
    """Start measuring. It reports after every task, since a rank may be killed at any time."""
    import coverage

    measuring = coverage.Coverage(data_file=None, config_file=False)
    measuring.config = config.open()
    measuring._warn_no_data = measuring._warn_unimported_source = False
    measuring._warn_preimported_source = False
    measuring.start()

    def report() -> None:
        collector: Any = measuring._collector
        sink = _Sink()
        collector.covdata, kept = sink, collector.covdata
        try:
            collector.flush_data()
        finally:
            collector.covdata = kept
        if sink.measured:
            runtime.link.tell(messages.Covered(sink.measured))

    runtime.after_each_task.append(report)


class _Sink:
    """Takes the place of coverage's database, which would cost milliseconds a task."""

    def __init__(self) -> None:
        self.measured: dict[str, Any] = {}

    def add_lines(self, found: dict[str, Any]) -> None:
        self.measured.update({path: list(each) for path, each in found.items() if each})

    add_arcs = add_lines

    def add_file_tracers(self, tracers: object) -> None:
        """Do nothing: files that are not Python are not measured in ranks."""
