"""Preparing a kind of device in a template, which has no way to report an error itself."""

from harness import devices

_errors: list[Exception] = []


def attempt(kind: str, count: int) -> None:
    try:
        devices.named(kind).prepare(count)
    except Exception as error:
        _errors.append(error)


def raise_if_failed() -> None:
    """Raise the template's error in a rank, which has inherited a device that is half prepared."""
    for error in _errors:
        raise error
