"""What ``query()`` and ``is_completed()`` answer.

Work has always ended here, where on a GPU it may not have. So the answer is false the first time
that nothing proves the work to have ended, and true the next. Code that goes on after a false
answer is then judged, and a loop that polls still ends.
"""

from harness.sim.races import tracking
from harness.sim.races.clocks import NOTHING, Clock, has_finished


class Poll:
    """The answers of one stream, event or work."""

    _denied: Clock = NOTHING  # the work that the last answer was false for

    def may_end(self, work: Clock) -> bool:
        if tracking.current_host() is None or has_finished(work):
            return True
        is_first = has_finished(self._denied)
        self._denied = work if is_first else NOTHING
        return not is_first
