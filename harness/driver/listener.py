"""What the caller of a task supplies: answers to the ranks, and a place for their output."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from harness.driver.output import LiveOutput, Output

Handler = Callable[[int, Any], Any]


@dataclasses.dataclass
class Listener:
    output: Output = dataclasses.field(default_factory=LiveOutput)
    # By topic; called with the rank and the message's body. An exception is raised in that rank.
    handlers: Mapping[str, Handler] = dataclasses.field(default_factory=dict)
    # 0 for an early exit that is no failure, such as a skip. The highest is reported.
    severity: Callable[[BaseException], int] = lambda error: 1
