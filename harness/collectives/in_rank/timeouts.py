"""Calls that end by themselves when their time is up, and what that does to their group."""

import contextlib
import datetime
import math
import re

import torch.distributed as dist

from harness._compat import groups

# The driver enforces the test's timeout. torch's own must not fire first.
NEVER = datetime.timedelta(days=7)
# gloo raises plain RuntimeErrors, so only the text tells these from a refusal of the arguments.
_GAVE_UP = re.compile(r"timed out|timeout|gloo.transport|monitoredBarrier", re.IGNORECASE)


def of_group(group: dist.ProcessGroup) -> float:
    """The seconds after which the group's calls fail. Infinite unless the user has set it."""
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):  # a backend need not tell
        return in_seconds(groups.timeout_in(groups.backends_of(group)[0].options))
    return math.inf


def in_seconds(timeout: object) -> float:
    is_set = isinstance(timeout, datetime.timedelta) and datetime.timedelta(0) < timeout < NEVER
    return timeout.total_seconds() if is_set else math.inf  # type: ignore[attr-defined]


def may_have_broken_the_group(error: BaseException) -> bool:
    """Whether the error may have left the group unusable.

    After a timeout gloo closes the group's connections, or leaves the call in its queue.
    """
    if isinstance(error, dist.DistError):
        return True
    return isinstance(error, RuntimeError) and bool(_GAVE_UP.search(str(error)))
