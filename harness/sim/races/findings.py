"""Raising a race, and seeing to it that one which was caught or could not be raised still fails."""

from collections.abc import Callable

from harness._util import expected
from harness.errors import StreamRace, add_note

listeners: list[Callable[[str], None]] = []  # told of each race's text when it is found
due: list[str] = []  # found where no exception can be raised, as in a free
# By their text, which survives a trip through C++ and keeps no frame's tensors alive.
_unexpected: list[str] = []
_CAUGHT = (
    "This was raised where it could not end the run, or the program caught it and went on. A test "
    "that expects it should take it with pytest.raises or assertRaises."
)


def add(text: str) -> None:
    expected.watch(_account_for)
    due.append(text)
    _unexpected.append(text)
    for listener in listeners:
        listener(text)


def raise_due() -> None:
    __tracebackhide__ = True
    if due:
        raise StreamRace(due.pop(0))


def unexpected() -> list[str]:
    """The races that no ``pytest.raises`` has taken."""
    return list(_unexpected)


def conclude(error: BaseException | None) -> BaseException | None:
    """What a task that ended with ``error`` should end with."""
    if not _unexpected:
        return error
    text, was_raised = _unexpected[0], _unexpected[0] not in due
    _unexpected.clear()
    due.clear()
    if isinstance(error, StreamRace):
        return error
    race = StreamRace(text)
    if error is None or expected.is_early_exit(error):
        if was_raised:
            add_note(race, _CAUGHT)
        return race
    # A future turns it into a RuntimeError, and a hook's owner may raise something else for it.
    race.__context__ = error
    return race.with_traceback(error.__traceback__)


def _account_for(error: BaseException | None) -> None:
    for message in expected.messages_in(error):
        for text in dict.fromkeys(_unexpected):
            if text in message:
                _unexpected.remove(text)
