"""Warnings that a rank's checks did not do their job: a dropped hazard, or calls left unchecked."""

import sys
import unittest
import warnings
from collections.abc import Iterator
from typing import Any

from harness._util.patching import wrap
from harness.errors import CollectiveHazard, CollectiveWarning

Line = tuple[str, int] | None


class Doubts:
    """The warnings that a rank owes its driver.

    They wait for the end of the task. Only then is it known what became of a hazard, and a warning
    that the filters turn into an error is then past the program's own ``except`` clauses.
    """

    def __init__(self) -> None:
        self._warnings: dict[str, Line] = {}
        # By their text, which survives a trip through C++ and keeps no frame's tensors alive.
        self._hazards: list[tuple[str, Line]] = []
        self._watches_pytest = False
        wrap(unittest.case._AssertRaisesContext, "__exit__")(self._leave_assert_raises)

    def add(self, text: str, line: Line) -> None:
        self._warnings.setdefault(text, line)

    def follow(self, hazard: CollectiveHazard, line: Line) -> CollectiveHazard:
        """Warn of ``hazard`` unless it ends the task or the test says that it expects it."""
        self._hazards.append((str(hazard), line))
        # Only now, because a rank of harness.run has pytest only if the user's code imports it.
        if not self._watches_pytest and (pytest := sys.modules.get("pytest")):
            self._watches_pytest = True
            wrap(pytest.ExceptionInfo, "fill_unfilled")(self._fill_exception_info)
            # Before pytest 8.4, raises(error, function) makes a full one instead.
            wrap(pytest.ExceptionInfo, "__init__")(self._fill_exception_info)
        return hazard

    def warn(self, error: BaseException | None) -> None:
        """Call it when a task ends, with the error that ended it, if any."""
        __tracebackhide__ = True
        if not (self._hazards or self._warnings):
            return
        has_failed = error is not None and not _is_early_exit(error)
        if has_failed:
            self._account_for(error)
        due, self._warnings = self._warnings, {}
        for text, line in self._hazards:
            due[_DROPPED.format(text)] = line
        self._hazards.clear()
        for text, line in due.items():
            try:
                warnings.warn_explicit(text, CollectiveWarning, *(line or ("<unknown>", 0)))
            except CollectiveWarning:  # the filters made it an error, which must not hide another
                if not has_failed:
                    raise

    def _account_for(self, error: BaseException | None) -> None:
        """``error`` is, wraps or was caused by hazards that were not dropped."""
        if not self._hazards:
            return
        for link in _chain(error, set()):
            message = " ".join(each for each in link.args if isinstance(each, str))
            found = [entry for entry in self._hazards if entry[0] in message]
            if found:
                self._hazards.remove(found[-1])

    def _fill_exception_info(self, original: Any, info: Any, /, *args: Any, **kwargs: Any) -> Any:
        """``pytest.raises`` does this with an exception that it takes."""
        result = original(info, *args, **kwargs)
        if info._excinfo is not None:
            self._account_for(info.value)
        return result

    def _leave_assert_raises(self, original: Any, context: Any, /, *details: Any) -> Any:
        __tracebackhide__ = True
        if is_taken := original(context, *details):
            self._account_for(details[1])
        return is_taken


_DROPPED = (
    "the program caught a CollectiveHazard and went on, so this call was never made: {} "
    "A test that expects the error should take it with pytest.raises or assertRaises."
)


def _is_early_exit(error: BaseException) -> bool:
    """A skip, or an example that Hypothesis is told to discard."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return not names.isdisjoint(("Skipped", "SkipTest", "UnsatisfiedAssumption"))


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = getattr(error, "exceptions", ())  # of an exception group
        members = members if isinstance(members, tuple) else ()
        for other in (error.__cause__, error.__context__, *members):
            yield from _chain(other, seen)
