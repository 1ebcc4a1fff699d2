"""``python -m harness.conformance``."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from harness._util.text import words
from harness.conformance import runner
from harness.conformance.report import Cell, Report
from harness.errors import HarnessError
from harness.options import parse_sizes
from harness.spawn import configure


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m harness.conformance",
        description="Check the installed torch's collectives against single-process references.",
        epilog="Exit status: 0 if all is as expected, 1 if not, 2 if it could not run.",
    )
    add = parser.add_argument
    add("--devices", default="cpu", metavar="KINDS", help="cpu (default), simcuda or cuda")
    add("--world-sizes", default="2,3", metavar="SIZES", help="(default: 2,3)")
    add("--backend", metavar="NAME", help="in place of the device's usual one")
    add("--preload", default="", metavar="MODULES", help="such as one that registers a backend")
    add("--collectives", nargs="+", default=["*"], metavar="PATTERN", help="rows, such as 'nn.*'")
    add("--features", nargs="+", default=["*"], metavar="PATTERN", help="columns, such as 'grad*'")
    add(
        "--examples",
        type=int,
        default=runner.DEFAULT_EXAMPLES,
        help="a cell (default: %(default)s)",
    )
    add("--seed", type=int, default=0, help="chooses the calls (default: 0)")
    add("--compile-backend", default="aot_eager", metavar="NAME", help="(default: aot_eager)")
    add(
        "--timeout",
        type=float,
        default=runner.DEFAULT_TIMEOUT,
        help="a cell (default: %(default)g s)",
    )
    add("--json", type=Path, metavar="FILE", help="also write the report there; - prints only it")
    add("--show", type=Path, metavar="FILE", help="print a saved report instead of running")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    prints_json = given.json == Path("-")
    target = None if prints_json else given.json
    try:
        if target and (target.is_dir() or not target.parent.is_dir()):
            raise ValueError(f"--json needs a file in a folder that exists, not {target}.")
        report = Report.load(given.show) if given.show else _run(given)
        print(report.to_json().rstrip() if prints_json else report)
        if target:
            target.write_text(report.to_json())
    except (HarnessError, ImportError, OSError, TypeError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    return 0 if report.passed else 1


def _run(given: argparse.Namespace) -> Report:
    if "" not in sys.path:  # as python -m does, so that --preload finds a module here
        sys.path.append("")
    configure(preload=["harness.conformance.trial", *words(given.preload)])
    with contextlib.redirect_stdout(sys.stderr):  # what the ranks print is not the report
        report = runner.run(
            devices=given.devices,
            world_sizes=parse_sizes(given.world_sizes),
            backend=given.backend,
            collectives=given.collectives,
            features=given.features,
            examples=given.examples,
            seed=given.seed,
            compile_backend=given.compile_backend,
            timeout=given.timeout,
            progress=_show_progress,
        )
    _show_progress(None)
    return report


def _show_progress(cell: Cell | None) -> None:
    if sys.stderr.isatty():
        text = cell and f"{cell.device}, {cell.world_size} ranks: {cell.collective}"
        print(f"\r\033[K{text or ''}", end="", file=sys.stderr, flush=True)
