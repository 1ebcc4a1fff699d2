"""What the caller of a task supplies: answers to the ranks, and a place for their output."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from harness.driver.output import LiveOutput, Output
from harness.errors import Severity

Handler = Callable[[int, Any], Any]


@dataclasses.dataclass
class Listener:
    output: Output = dataclasses.field(default_factory=LiveOutput)
    # By topic; called with the rank and the message's body. An exception is raised in that rank.
    handlers: Mapping[str, Handler] = dataclasses.field(default_factory=dict)
    severity: Callable[[BaseException], Severity] = lambda error: Severity.FAILURE
