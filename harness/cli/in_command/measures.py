"""The flags for a GPU's size and a trace, and what the command shows of its run at the end."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.cli import figures
from harness.cli.in_command import output, table
from harness.cli.settings import Settings
from harness.tracing import chrome
from harness.tracing.events import START
from harness.tracing.records import Fault


def parse_trace(text: str) -> str:
    """Check that the trace can be written, before the run, which may be long."""
    path = Path(text).expanduser().absolute()
    advice = "Name a file, such as trace.json."
    if path.is_dir() or text.endswith(os.sep):
        raise ValueError(f"{text!r} is a folder. {advice}")
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif path.is_file():
            with path.open("r+b") as file:
                # As when FILE is forgotten, and the command's first word takes its place.
                if not START.encode().startswith(file.read(len(START))):
                    raise ValueError(f"{text!r} exists, and is no trace of ours. {advice}")
    except OSError as error:
        raise ValueError(f"cannot write {text!r} ({error.strerror}).") from None
    return str(path)


def prepare(settings: Settings) -> None:
    os.mkdir(settings.figures_folder)
    os.mkdir(settings.logs_folder)


def show(settings: Settings, verdicts: Sequence[Fault]) -> bool:
    """Write the trace and print the table. Return whether all that was asked for could be done."""
    is_done = settings.trace is None or _write_trace(settings.trace, settings, verdicts)
    if text := table.describe(figures.found_in(settings.figures_folder), settings.gpu_memory):
        output.say(text)
    return is_done


def _write_trace(path: str, settings: Settings, verdicts: Sequence[Fault]) -> bool:
    try:
        chrome.write(path, settings.logs_folder, verdicts)
    except OSError as error:
        output.say(f"error: the trace could not be written to {path} ({error.strerror}).")
        return False
    output.say(f"the trace is in {path}. Open it in Perfetto.")
    return True
