"""Warnings that a rank's checks did not do their job: a dropped hazard, or calls left unchecked."""

import warnings

from harness._util import expected
from harness.errors import CollectiveHazard, CollectiveWarning

Line = tuple[str, int] | None


class DeferredWarnings:
    """The warnings that a rank owes its driver.

    They wait for the end of the task. Only then is it known what became of a hazard, and a warning
    that the filters turn into an error is then past the program's own ``except`` clauses.
    """

    def __init__(self) -> None:
        self._warnings: dict[str, Line] = {}
        # By their text, which survives a trip through C++ and keeps no frame's tensors alive.
        self._hazards: list[tuple[str, Line]] = []
        expected.watch(self._account_for)  # a with statement looks __exit__ up on its way in

    def add(self, text: str, line: Line) -> None:
        self._warnings.setdefault(text, line)

    def follow(self, hazard: CollectiveHazard, line: Line) -> CollectiveHazard:
        """Warn of ``hazard`` unless it ends the task or the test says that it expects it."""
        self._hazards.append((str(hazard), line))
        expected.watch(self._account_for)
        return hazard

    def warn(self, error: BaseException | None) -> None:
        """Give the warnings. Call it when a task ends, with the error that ended it, if any."""
        __tracebackhide__ = True
        if not (self._hazards or self._warnings):
            return
        has_failed = error is not None and not expected.is_early_exit(error)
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
        """Forget the hazards that ``error`` is, wraps or was caused by: they were not dropped."""
        if not self._hazards:
            return
        for message in expected.messages_in(error):
            found = [entry for entry in self._hazards if entry[0] in message]
            if found:
                self._hazards.remove(found[-1])


_DROPPED = (
    "the program caught a CollectiveHazard and went on, so this call was never made: {} "
    "A test that expects the error should take it with pytest.raises or assertRaises."
)
