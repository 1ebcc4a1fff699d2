"""What the functions that a user passes in can be called with."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Sequence


def asked_for(function: Callable[..., object], names: Iterable[str]) -> list[str]:
    """Those of ``names`` that ``function`` has a parameter for."""
    with contextlib.suppress(TypeError, ValueError):  # a builtin may have no signature
        parameters = inspect.signature(function).parameters
        return [name for name in names if name in parameters]
    return []


def check_takes(
    name: str,
    function: Callable[..., object],
    parameters: Sequence[str],
    optional: Sequence[str] = (),
) -> None:
    """Raise unless ``function`` takes ``parameters``.

    ``optional`` are passed by keyword, to a function that asks for them.
    """
    try:
        with contextlib.suppress(ValueError):
            keywords = dict.fromkeys(asked_for(function, optional))
            inspect.signature(function).bind(*parameters, **keywords)
    except TypeError as error:
        extras = f", and may also take {' and '.join(optional)} by name" if optional else ""
        raise TypeError(
            f"{name} must be a function of ({', '.join(parameters)}){extras}, but {error}."
        ) from None
