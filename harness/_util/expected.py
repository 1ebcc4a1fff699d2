"""Telling an exception that a test expects from one that the program swallowed."""

import sys
import unittest
from collections.abc import Callable, Iterator
from typing import Any

from harness._util.patching import wrap

_watchers: list[Callable[[BaseException | None], None]] = []
_watched: set[str] = set()


def watch(watcher: Callable[[BaseException | None], None]) -> None:
    """Tell ``watcher`` of each exception that ``pytest.raises`` or ``assertRaises`` takes.

    Call it before each raise: a rank of ``harness.run`` has pytest only once its code imports it.
    """
    if watcher not in _watchers:
        _watchers.append(watcher)
    if "unittest" not in _watched:
        _watched.add("unittest")
        wrap(unittest.case._AssertRaisesContext, "__exit__")(_leave_assert_raises)
    if "pytest" not in _watched and (pytest := sys.modules.get("pytest")):
        _watched.add("pytest")
        wrap(pytest.ExceptionInfo, "fill_unfilled")(_fill_exception_info)


def messages_in(error: BaseException | None) -> Iterator[str]:
    """Yield the messages of the error, of what it wraps, and of what caused it."""
    for link in _chain(error, set()):
        yield " ".join(each for each in link.args if isinstance(each, str))


def is_early_exit(error: BaseException) -> bool:
    """Whether the error is a skip, or tells Hypothesis to discard the example."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return not names.isdisjoint(("Skipped", "SkipTest", "UnsatisfiedAssumption"))


def _fill_exception_info(original: Any, info: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(info, *args, **kwargs)
    _tell(info.value)
    return result


def _leave_assert_raises(original: Any, context: Any, /, *details: Any) -> Any:
    __tracebackhide__ = True
    if is_taken := original(context, *details):
        _tell(details[1])
    return is_taken


def _tell(error: BaseException | None) -> None:
    for watcher in _watchers:
        watcher(error)


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = getattr(error, "exceptions", ())  # of an exception group
        members = members if isinstance(members, tuple) else ()
        for other in (error.__cause__, error.__context__, *members):
            yield from _chain(other, seen)
