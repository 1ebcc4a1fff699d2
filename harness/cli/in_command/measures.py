"""The flags for a trace and a report, and what the command shows of its run at the end."""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.cli.in_command import output, report, table
from harness.cli.in_command.summary import Summary
from harness.cli.settings import Settings
from harness.tracing import chrome, events
from harness.tracing.records import Fault

_DRAWING_SECONDS = 0.1  # at a time, since the ranks' messages wait meanwhile
_SECONDS_BETWEEN_LOOKS = 0.5


def _parse_output(kind: str, start: str, text: str) -> str:
    """Check that the file can be written, before the run, which may be long."""
    path = Path(text).expanduser().absolute()
    advice = f"Name a file, such as {kind}.json."
    if path.is_dir() or text.endswith(os.sep):
        raise ValueError(f"{text!r} is a folder. {advice}")
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.parent).close()
        elif path.is_file():
            with path.open("r+b") as file:
                # As when FILE is forgotten, and the command's first word takes its place.
                if not start.encode().startswith(file.read(len(start))):
                    raise ValueError(f"{text!r} exists, and is no {kind} of ours. {advice}")
    except OSError as error:
        raise ValueError(f"cannot write {text!r} ({error.strerror}).") from None
    return str(path)


parse_trace = functools.partial(_parse_output, "trace", events.START)
parse_report = functools.partial(_parse_output, "report", report.START)


class GrowingTrace:
    """Keeps the file of ``--trace`` up to date, if there is one."""

    def __init__(self, settings: Settings) -> None:
        self._path = settings.trace or ""
        self._trace = chrome.Trace(self._path, settings.logs_folder)
        self._next_look = 0.0

    def step(self) -> None:
        is_due = self._path and time.monotonic() >= self._next_look
        if is_due and self._trace.catch_up(_DRAWING_SECONDS):
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def finish(self, verdicts: Sequence[Fault]) -> bool:
        """Return whether all that was asked for could be done."""
        if not (path := self._path):
            return True
        if is_done := _write("trace", path, lambda: self._trace.finish(verdicts)):
            output.say(f"the trace is in {path}. Open it in Perfetto.")
        return is_done


def prepare(settings: Settings) -> None:
    os.mkdir(settings.figures_folder)
    os.mkdir(settings.logs_folder)
    os.mkdir(settings.diverted_folder)


def show(summary: Summary) -> None:
    if not summary.is_empty:
        output.say(table.describe(summary))
    if summary.sample is not None:
        output.say(summary.sample.describe())
    if summary.syncs is not None:
        output.say(table.describe_syncs(summary.syncs))


def write_report(settings: Settings, summary: Summary, command: Sequence[str], status: int) -> bool:
    path = settings.report
    return path is None or _write(
        "report", path, lambda: report.write(path, summary, command, status)
    )


def _write(kind: str, path: str, write: Callable[[], None]) -> bool:
    try:
        write()
    except OSError as error:
        output.say(f"error: the {kind} could not be written to {path} ({error.strerror}).")
        return False
    return True
