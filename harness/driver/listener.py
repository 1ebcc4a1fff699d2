"""What the caller of a task supplies: answers to the ranks, and a place for their output."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from harness.driver.output import LiveOutput, Output
from harness.errors import Severity

Handler = Callable[[int, Any], object]  # called with the rank and the message
Handlers = Mapping[type, Handler]  # by the message's type


@dataclasses.dataclass
class Listener:
    """Answers the ranks and takes their output.

    A front end makes one for each task, in the driver.
    """

    output: Output = dataclasses.field(default_factory=LiveOutput)
    # A question's handler gives its answer, and an exception there is raised in the rank.
    handlers: Handlers = dataclasses.field(default_factory=dict)
    severity: Callable[[BaseException], Severity] = lambda error: Severity.FAILURE
