"""What a conformance run found, as a table and as JSON."""

import dataclasses
import json
import os
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from harness._util.text import indent, spans

AGREES, UNSUPPORTED, WRONG = STATUSES = "agrees", "unsupported", "wrong"
FAILS = "fails"  # what a fault predicts where it raises for some calls and is wrong for others
_FORMAT, _VERSION = "harness-conformance", 1
_LEGEND = (
    ". agrees   - unsupported (it raises)   X wrong (values, a crash or a hang)\n"
    "x, ~ wrong or unsupported through a known fault   ! a known fault that no longer shows"
)

Judged = TypeVar("Judged", bound=Any)


def worst(findings: Iterable[Judged]) -> Judged:
    return max(findings, key=lambda finding: STATUSES.index(finding.status))


@dataclasses.dataclass(frozen=True)
class Cell:
    """One function with one feature, on one device and world size."""

    collective: str
    """The row, such as ``dist.all_reduce``."""
    feature: str
    """The column, such as ``strided``."""
    device: str
    """``cpu``, ``simcuda`` or ``cuda``. A stored report may name a kind that is not installed."""
    backend: str
    """The backend of the default group."""
    world_size: int
    """The number of ranks."""
    status: str
    """``agrees``, ``unsupported`` or ``wrong``."""
    examples: int
    """How many calls were tried."""
    call: str | None = None
    """The smallest call found that does not agree, as code."""
    message: str | None = None
    """What that call did."""
    fault: str | None = None
    """The name of the known fault that covers this cell."""
    link: str | None = None
    """Where that fault is described."""
    expected: str | None = None
    """The status that the fault predicts here, or ``fails`` for either of the two."""

    @property
    def is_surprise(self) -> bool:
        """Wrong with no known fault to explain it, or at odds with the fault."""
        if self.expected is not None:
            return self.status == AGREES if self.expected == FAILS else self.status != self.expected
        return self.status == WRONG and self.fault is None


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of a run. ``str`` gives the table."""

    torch: str
    """The version of torch."""
    cells: tuple[Cell, ...]
    """Everything that ran."""
    skipped: tuple[str, ...] = ()
    """What did not run, and why."""
    simulated: bool = False
    """Whether its ``cuda`` cells ran under harness-sim, and so on no GPU."""

    @property
    def passed(self) -> bool:
        """Whether something ran as it should, and nothing was a surprise."""
        ran = any(cell.status == AGREES or cell.fault for cell in self.cells)
        return ran and not any(cell.is_surprise for cell in self.cells)

    def to_json(self) -> str:
        """The report in the stable format that ``load`` reads."""
        content = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self)}
        if not self.simulated:
            del content["simulated"]
        return json.dumps(content, indent=1) + "\n"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a report that this release, or an earlier one, wrote."""
        try:
            content = _typed("its content", json.loads(Path(path).read_bytes()), dict)
            if content["format"] != _FORMAT:
                raise ValueError(f"its format is not {_FORMAT!r}")
            if _typed("version", content["version"], int) <= _VERSION:
                cells = _typed("cells", content["cells"], list)
                skipped = _typed("skipped", content["skipped"], list)
                return cls(
                    _typed("torch", content["torch"], str),
                    tuple(_read_cell(f"cells[{i}]", cell) for i, cell in enumerate(cells)),
                    tuple(_typed(f"skipped[{i}]", why, str) for i, why in enumerate(skipped)),
                    content.get("simulated") is True,
                )
        except (KeyError, RecursionError, ValueError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{path} is not a report that --json wrote, or has been damaged: {problem}. "
                "Write it again with --json."
            ) from None
        raise ValueError(
            f"{path} has format version {content['version']}. Upgrade sharding-harness to read it."
        )

    def __str__(self) -> str:
        lines = []
        for (device, backend), cells in _grouped(self.cells, "device", "backend").items():
            sizes = spans({cell.world_size for cell in cells})
            lines += [f"torch {self.torch}, {backend} on {device}, world sizes {sizes}", ""]
            lines += [*_table(cells), ""]
        lines += [_LEGEND, ""]
        lines += ["The GPUs were simulated by harness-sim."] * self.simulated
        shown = (cell for cell in self.cells if cell.fault and cell.status != AGREES)
        lines += [f"Known: {fault}  {link}" for fault, link in _grouped(shown, "fault", "link")]
        lines += [f"Skipped: {reason}" for reason in self.skipped]
        surprises = [cell for cell in self.cells if cell.is_surprise]
        for first, *_ in _grouped(surprises, "collective", "feature", "device").values():
            lines += ["", *_explain(first)]
        counts = (f"{sum(c.status == status for c in self.cells)} {status}" for status in STATUSES)
        verdict = "passed" if self.passed else "FAILED"
        lines += ["", f"{verdict}: {', '.join(counts)}; {len(surprises)} not as expected"]
        return "\n".join(lines)


def _typed(place: str, value: Any, kind: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind):
        wanted = getattr(kind, "__name__", kind)
        raise ValueError(f"{place} is {reprlib.repr(value)}, which is not of type {wanted}")
    return value


def _read_cell(place: str, given: Any) -> Cell:
    fields = {field.name: field for field in dataclasses.fields(Cell)}
    for name, value in _typed(place, given, dict).items():
        if name not in fields:
            raise ValueError(f"{place} has the unknown field {name!r}")
        _typed(f"{place}.{name}", value, fields[name].type)
    for name, field in fields.items():
        if name not in given and field.default is dataclasses.MISSING:
            raise ValueError(f"{place} has no {name!r}")
    cell = Cell(**given)
    if cell.status not in STATUSES or cell.expected not in (None, FAILS, *STATUSES):
        name = "expected" if cell.status in STATUSES else "status"
        raise ValueError(f"{place}.{name} is {given[name]!r}, which is no status")
    return cell


def _grouped(cells: Iterable[Cell], *fields: str) -> dict[tuple[Any, ...], list[Cell]]:
    groups: dict[tuple[Any, ...], list[Cell]] = {}
    for cell in cells:
        groups.setdefault(tuple(getattr(cell, field) for field in fields), []).append(cell)
    return groups


def _table(cells: list[Cell]) -> Iterator[str]:
    from harness.conformance.features import FEATURES

    present = dict.fromkeys(cell.feature for cell in cells)
    features = [feature for feature in {**FEATURES, **present} if feature in present]
    width = max(len(cell.collective) for cell in cells) + 2
    for index, feature in enumerate(features):
        yield " " * width + "| " * index + feature
    for (collective,), row in _grouped(cells, "collective").items():
        columns = _grouped(row, "feature")
        marks = (_mark(columns.get((feature,), [])) for feature in features)
        yield (collective.ljust(width) + " ".join(marks)).rstrip()


def _mark(cells: list[Cell]) -> str:
    """The worst over the world sizes."""
    if not cells:
        return " "
    if surprises := [cell for cell in cells if cell.is_surprise]:
        return "X" if worst(surprises).status == WRONG else "!"
    cell = worst(cells)
    return (".~x" if cell.fault else ".-X")[STATUSES.index(cell.status)]


def _explain(cell: Cell) -> Iterator[str]:
    place = f"{cell.device}, {cell.world_size} ranks"
    yield f"{cell.collective}, {cell.feature} ({place}): {cell.status}"
    if cell.expected is not None:
        yield f"  The known fault {cell.fault!r} predicts: {cell.expected}. Has torch changed it?"
    if cell.call is not None and cell.call not in str(cell.message):
        yield f"  {cell.call}"
    if cell.message is not None:
        yield indent(cell.message)
