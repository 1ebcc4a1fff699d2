"""Raising a race, and seeing to it that one which was caught or could not be raised still fails."""

from collections.abc import Collection

from harness._util import expected
from harness.errors import StreamRace, add_note
from harness.sim.machine import machine
from harness.sim.races.reports import Report

is_on = False
allowed: Collection[str] = ()  # the rules that are off
_due: list[str] = []  # found, and yet to be raised
# By their text, which survives a trip through C++ and keeps no frame's tensors alive.
_unexpected: list[str] = []
_CAUGHT = (
    "This was raised where it could not end the run, or the program caught it and went on. A test "
    "that expects it should take it with pytest.raises or assertRaises."
)


def add(race: Report) -> None:
    if race.rule not in allowed:
        expected.watch(_account_for)
        _due.append(race.text)
        _unexpected.append(race.text)
        machine.late_errors.append(raise_due)
        machine.observers.tell("faulted", StreamRace(race.text))
        machine.settle()  # one missing wait would go on to be reported for every tensor behind it


def raise_due() -> None:
    if _due:
        machine.late_errors.remove(raise_due)
        machine.settle()  # or the tensors that die with the error's frames would be reported too
        raise StreamRace(_due.pop(0))


def conclude(error: BaseException | None) -> BaseException | None:
    """What a task that ended with ``error`` should end with."""
    if not _unexpected:
        return error
    text, was_raised = _unexpected[0], _unexpected[0] not in _due
    _unexpected.clear()
    _due.clear()
    machine.late_errors[:] = [each for each in machine.late_errors if each is not raise_due]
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
