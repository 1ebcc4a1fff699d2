"""The settings that torch and NumPy keep for a process or a thread, out of Python's sight."""

import sys

SEED = "torch's seed"


def read() -> dict[str, object]:
    """By the names that a report gives them, for the libraries that are imported."""
    settings: dict[str, object] = {"the recursion limit": sys.getrecursionlimit()}
    if numpy := sys.modules.get("numpy"):
        settings["NumPy's handling of errors"] = numpy.geterr()
    if torch := sys.modules.get("torch"):
        from harness._compat import settings as torch_settings

        settings |= {SEED: torch.initial_seed(), **torch_settings.read()}
    return settings


def changed(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """A library that was imported in between has nothing to compare with."""
    return [name for name, value in before.items() if after[name] != value]
