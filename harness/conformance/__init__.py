"""The conformance suite: every collective of the installed torch against ``harness.reference``.

Run it with ``python -m harness.conformance``.
"""

from harness.conformance.report import Cell, Report
from harness.conformance.runner import run

__all__ = ["Cell", "Report", "run"]
