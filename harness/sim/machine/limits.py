"""Saying what the simulator cannot run, or cannot judge."""

import os
import warnings

from harness import devices
from harness._util import callers
from harness.errors import HarnessWarning

_said: set[tuple[str, tuple[str, int] | None]] = set()


def elsewhere(device: str = "cuda") -> str:
    """The last way round. Under harness-sim, ``device='cuda'`` is simulated too."""
    if devices.SIMULATION in os.environ:
        return f"run this without harness-sim, on {'a GPU' if device == 'cuda' else 'the CPU'}"
    return f"run this test with device={device!r}"


def refusal(what: str, lacks: str, advice: str) -> NotImplementedError:
    """The error for a part of CUDA that is not simulated."""
    return NotImplementedError(
        f"{what} cannot run on simcuda, which has no {lacks}. {advice}, or {elsewhere()}. "
        f"Called at {callers.where()}."
    )


def warn_unchecked(what: str, why: str) -> None:
    """Warn that only a GPU could give the verdict, once for each line of the user's."""
    if (what, line := callers.user_line()) not in _said:
        message = f"Not checked without a GPU: {what}, at {callers.describe(line)}. {why}."
        warnings.warn_explicit(message, HarnessWarning, *(line or ("<torch>", 0)))
        _said.add((what, line))  # only now, so that a filter of "error" fails every time
