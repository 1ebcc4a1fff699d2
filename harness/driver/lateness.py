"""The report of a call that has outlasted its group's timeout."""

from collections.abc import Mapping

from harness.collectives.messages import TimedOut
from harness.driver import stacks
from harness.errors import RankTimeout
from harness.wire.frames import Frame

_ADVICE = (
    "As on NCCL, the watchdog ends the process, and no except clause sees it. Give the group a "
    "longer timeout, or set TORCH_NCCL_BLOCKING_WAIT=1 to get an exception from the wait."
)


def watchdog_error(
    rank: int, notice: TimedOut, threads: Mapping[int, list[list[Frame]]]
) -> RankTimeout:
    """Show where the late ranks are. If those are not known, show all but the one that waits."""
    late = {r: own for r, own in threads.items() if r in notice.late or not notice.late}
    late.pop(rank, None)
    return RankTimeout("\n".join([notice.words, *stacks.describe(late), _ADVICE]))
