"""Is the state that was loaded exactly the state that was saved?"""

from collections.abc import Iterator, Sequence

from harness._util.text import indent
from harness.checks import differences
from harness.checks.pieces import Whole, assemble
from harness.checks.training.model_state import merge_ranks
from harness.checks.training.phases import BUFFER, STATE
from harness.checks.training.recording import StepRecord
from harness.errors import TrainingMismatch

__tracebackhide__ = True

_REBUILT = (
    "the new model was built from another seed; if this tensor is meant to be rebuilt and not "
    "saved, give it a seed of its own in build"
)


def compare(saved: Sequence[StepRecord], loaded: Sequence[StepRecord], step: int) -> None:
    """Each is a record for every rank, and their world sizes may differ."""
    for phase, name, problems in _comparisons(saved, loaded):
        if problems:
            error = TrainingMismatch(
                f"loading did not restore {phase} {name}, as saved after step {step}:\n"
                + indent("\n".join([*problems, *([] if phase == STATE else [_REBUILT])]))
            )
            error.step, error.phase, error.name = step, phase, name
            raise error


def _comparisons(
    saved: Sequence[StepRecord], loaded: Sequence[StepRecord]
) -> Iterator[tuple[str, str, list[str]]]:
    for phase in saved[0].state:
        before, after = (_assembled(records, phase) for records in (saved, loaded))
        for name, (value, *_) in before.items():
            if name not in after:
                yield phase, name, ["no rank holds it"]
            elif after[name].value.dtype == value.dtype:
                yield phase, name, differences.describe(after[name], value, 0, len(loaded))
            elif phase == BUFFER:  # which mixed precision casts only in the first forward
                cast = Whole(after[name].value.to(value.dtype))
                yield phase, name, differences.describe(cast, value, 0, len(loaded))
            else:
                yield phase, name, [f"it is {after[name].value.dtype}, and was {value.dtype}"]
    settings = {name: value for each in saved for name, value in each.hyperparameters.items()}
    for record in loaded:
        for name, setting in record.hyperparameters.items():
            if settings.get(name, setting) != setting:
                yield STATE, name, [f"it is {setting}, and was {settings[name]}"]


def _assembled(records: Sequence[StepRecord], phase: str) -> dict[str, Whole]:
    held = merge_ranks(record.state[phase] for record in records)
    return {name: assemble(pieces) for name, pieces in held.items()}
