"""Saying that the simulator cannot tell whether something would work on a GPU."""

import warnings

from harness._util import callers
from harness.errors import HarnessWarning

_said: set[tuple[str, tuple[str, int] | None]] = set()


def warn(what: str, why: str) -> None:
    """Warn once for each line of the user's."""
    if (what, line := callers.user_line()) not in _said:
        message = f"Not checked without a GPU: {what}, at {callers.describe(line)}. {why}."
        warnings.warn_explicit(message, HarnessWarning, *(line or ("<torch>", 0)))
        _said.add((what, line))  # only now, so that a filter of "error" fails every time
