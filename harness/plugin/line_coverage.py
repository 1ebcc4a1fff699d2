"""Lines run in ranks count for the coverage that this process measures, as under pytest-cov."""

import copy
import os
import sys
from typing import Any

from harness.wire.parcels import Parcel, pack

TOPIC = "coverage"


def _measuring() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage and coverage.Coverage.current()


def configuration(start_directory: str) -> Parcel | None:
    """For the ranks, whose working directory may be another by the time they start."""
    if not (measuring := _measuring()):
        return None
    config = copy.copy(measuring.config)
    paths = {entry: os.path.join(start_directory, entry) for entry in config.source or ()}
    config.source = [
        path if os.path.isdir(path) else entry for entry, path in paths.items()
    ] or None
    config.parallel = config.relative_files = config.sigterm = False
    config.dynamic_context = None  # the driver adds its own
    return pack(config, "the coverage configuration")


def add(rank: int, measured: dict[str, Any]) -> None:
    if measuring := _measuring():
        data = measuring.get_data()
        if measuring.config.relative_files:
            measured = {measuring._file_mapper(path): found for path, found in measured.items()}
        (data.add_arcs if measuring.config.branch else data.add_lines)(measured)


def start_in_rank(runtime: Any, config: Parcel) -> None:
    """It reports after every task, since a rank may be killed at any time."""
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
            runtime.link.tell(TOPIC, sink.measured)

    runtime.after_each_task.append(report)


class _Sink:
    """Takes the place of coverage's database, which would cost milliseconds a task."""

    def __init__(self) -> None:
        self.measured: dict[str, Any] = {}

    def add_lines(self, found: dict[str, Any]) -> None:
        self.measured.update({path: list(each) for path, each in found.items() if each})

    add_arcs = add_lines

    def add_file_tracers(self, tracers: object) -> None:
        """Files that are not Python are not measured in ranks."""
