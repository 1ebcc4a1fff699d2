"""Is the state that was loaded exactly the state that was saved?"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness._util.text import indent
from harness.checks import differences
from harness.checks.pieces import Whole
from harness.checks.training.hyperparameters import AFTERWARDS
from harness.checks.training.model_state import merge_ranks
from harness.checks.training.optimizers import Settings
from harness.checks.training.phases import BUFFER, STATE
from harness.checks.training.recording import StepRecord
from harness.checks.training.reference_run import Values
from harness.checks.training.transfer import Transfer
from harness.errors import TrainingMismatch

__tracebackhide__ = True

_REBUILT = (
    "the new model was built from another seed; if this tensor is meant to be rebuilt and not "
    "saved, give it a seed of its own in build"
)


class Saved(NamedTuple):
    """The whole state of a run at the time of saving, as rank 0 has put it together."""

    step: int
    state: dict[str, Values]  # by phase
    settings: Settings  # hyperparameters, and the schedulers' and the scaler's counters


def assemble(records: Sequence[StepRecord], transfer: Transfer) -> Saved:
    state = {
        phase: transfer.wholes(merge_ranks(record.state[phase] for record in records))
        for phase in records[0].state
    }
    settings = {name: value for record in records for name, value in _settings(record)}
    return Saved(records[0].index, state, settings)


def compare(saved: Saved, loaded: Sequence[StepRecord], transfer: Transfer) -> None:
    """Fail unless the loaded state is the saved one.

    ``loaded`` has a record for every rank, of a world that may have another size.
    """
    for phase, name, problems in _comparisons(saved, loaded, transfer):
        if problems:
            error = TrainingMismatch(
                f"loading did not restore {phase} {name}, as saved after step {saved.step}:\n"
                + indent("\n".join([*problems, *([] if phase == STATE else [_REBUILT])]))
            )
            error.step, error.phase, error.name = saved.step, phase, name
            raise error


def _comparisons(
    saved: Saved, loaded: Sequence[StepRecord], transfer: Transfer
) -> Iterator[tuple[str, str, list[str]]]:
    for phase, before in saved.state.items():
        if phase == STATE and loaded[0].is_engine:
            continue  # its optimizer shows only in the next step, which then compares the state
        held = merge_ranks(record.state[phase] for record in loaded)
        for name, value in before.items():
            if name not in held:
                yield phase, name, ["no rank holds it"]
                continue
            after = transfer.whole(held[name])
            if after.value.dtype == value.dtype:
                yield phase, name, differences.describe(after, value, 0, len(loaded))
            elif phase == BUFFER:  # which mixed precision casts only in the first forward
                cast = Whole(after.value.to(value.dtype))
                yield phase, name, differences.describe(cast, value, 0, len(loaded))
            else:
                yield phase, name, [f"it is {after.value.dtype}, and was {value.dtype}"]
    for record in loaded:
        for name, setting in _settings(record):
            if saved.settings.get(name, setting) != setting:
                yield STATE, name, [f"it is {setting}, and was {saved.settings[name]}"]


def _settings(record: StepRecord) -> Iterator[tuple[str, object]]:
    for name, groups in record.hyperparameters.get(AFTERWARDS, {}).items():
        yield from ((f"{name} ({key})", value) for own in groups for key, value in own.items())
    yield from record.counters.items()
