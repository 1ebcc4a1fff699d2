"""Adding the lines that ranks run to the coverage that this process measures."""

import copy
import os
import sys
from typing import Any

from harness.plugin.common import messages
from harness.wire.parcels import Parcel, pack


def _measuring() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage and coverage.Coverage.current()


def configuration(start_directory: str) -> Parcel | None:
    """Pack coverage's settings for the ranks, whose working directory may be another by then."""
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


def add(rank: int, told: messages.Covered) -> None:
    measured = told.measured
    if measuring := _measuring():
        data = measuring.get_data()
        if measuring.config.relative_files:
            measured = {measuring._file_mapper(path): found for path, found in measured.items()}
        (data.add_arcs if measuring.config.branch else data.add_lines)(measured)
