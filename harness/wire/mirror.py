"""The driver's environment, working directory, ``sys.path`` and warning filters, for its ranks."""

import contextlib
import os
import sys
import warnings
from collections.abc import Collection
from typing import NamedTuple

from harness.errors import PicklingError
from harness.wire import parcels


class ProcessState(NamedTuple):
    """One process's environment, working directory and ``sys.path`` at one moment."""

    environment: dict[str, str]
    directory: str | None  # None once it has been deleted
    path: list[str]

    @classmethod
    def current(cls) -> "ProcessState":
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = None
        return cls(_read_environment(), directory, list(sys.path))

    def changes_since(self, old: "ProcessState") -> "Changes":
        variables: dict[str, str | None] = {}
        if self.environment != old.environment:
            variables.update(dict.fromkeys(old.environment.keys() - self.environment.keys()))
            variables.update(self.environment.items() - old.environment.items())
        return Changes(
            variables,
            self.directory if self.directory != old.directory else None,
            (old.path, self.path) if self.path != old.path else None,
        )


class Changes(NamedTuple):
    """The differences between two such states.

    Applying only those keeps what a rank's imports and fixtures have set.
    """

    variables: dict[str, str | None]
    directory: str | None
    path: tuple[list[str], list[str]] | None

    def apply(self, keep: Collection[str] = ()) -> None:
        for name, value in self.variables.items():
            if name in keep:
                continue
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if self.directory is not None:
            with contextlib.suppress(FileNotFoundError):
                os.chdir(self.directory)
        if self.path is not None:
            old, new = self.path
            sys.path[:] = [entry for entry in sys.path if entry not in old + new] + new


_last_environment: tuple[dict[bytes, bytes], dict[str, str]] = ({}, {})


def _read_environment() -> dict[str, str]:
    """Read the environment.

    Decoding every variable is slow enough to show in each test, so only changed ones are.
    """
    global _last_environment
    raw = getattr(os.environ, "_data", None)
    if raw is None:
        return dict(os.environ)
    old, decoded = _last_environment
    if raw != old:
        raw, decoded = dict(raw), dict(decoded)
        for name, _ in raw.items() ^ old.items():
            if name in raw:
                decoded[os.fsdecode(name)] = os.fsdecode(raw[name])
            else:
                del decoded[os.fsdecode(name)]
        _last_environment = raw, decoded
    return decoded


def pack_filters() -> list[parcels.Parcel]:
    packed = []
    for entry in warnings.filters:
        with contextlib.suppress(PicklingError):  # then no rank can raise that category either
            packed.append(parcels.pack(entry, "a warning filter"))
    return packed


def open_filters(packed: list[parcels.Parcel]) -> list[object]:
    filters = []
    for parcel in packed:
        with contextlib.suppress(PicklingError):
            filters.append(parcel.open())
    return filters


def install_filters(filters: list[object]) -> None:
    warnings.resetwarnings()  # also forgets which warnings were already shown once
    warnings.filters.extend(filters)  # type: ignore[attr-defined]
