"""Pickling sentinels, such as a module's ``MISSING = object()``, whose only state is identity."""

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType

_TOO_BIG_TO_SEARCH = ("torch.", "sympy.", "numpy.", "__main__")
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__eq__")


def reduce_sentinel(value: object, modules: Iterable[ModuleType] | None = None) -> object:
    """Pickle a sentinel by its name in one of ``modules``, by default the imported ones."""
    if not _is_stateless(value):
        return NotImplemented
    for owner, name in holders_of(value, modules):
        return _look_up, (owner, name, type(value))
    return NotImplemented


def holders_of(
    value: object, modules: Iterable[ModuleType] | None = None
) -> Iterator[tuple[ModuleType | type, str]]:
    """The modules, and then their classes, that have this very object as an attribute."""
    if modules is None:
        modules = (
            module
            for name, module in list(sys.modules.items())
            if type(module) is ModuleType
            and not name.startswith(_TOO_BIG_TO_SEARCH)
            and vars(module).get("__spec__")
        )
    searched = list(modules)
    classes = (
        member
        for module in searched
        for member in list(vars(module).values())
        if issubclass(type(member), type) and vars(member).get("__module__") == module.__name__
    )
    for owner in itertools.chain(searched, classes):
        if any(map(operator.is_, vars(owner).values(), itertools.repeat(value))):
            yield from ((owner, name) for name, each in list(vars(owner).items()) if each is value)


def _is_stateless(value: object) -> bool:
    kind = type(value)
    if kind is object:
        return True
    return (
        kind.__basicsize__ <= _Plain.__basicsize__
        and kind.__dictoffset__ != 0
        and not any(name in vars(base) for base in kind.__mro__[:-1] for name in _PICKLING)
        and not any("__slots__" in vars(base) and base.__slots__ for base in kind.__mro__)  # type: ignore[attr-defined]
        and not vars(value)
    )


class _Plain:
    """As large as an instance that holds no state of a builtin type."""


def _look_up(owner: object, name: str, kind: type) -> object:
    """Find a sentinel by name, or make a new one.

    Importing the module again need not make it, as when a hook or a fixture did.
    """
    found = vars(owner).get(name)
    return found if type(found) is kind else object.__new__(kind)
