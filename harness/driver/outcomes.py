"""How each rank's part of a task ended, and the one exception that sums that up."""

import dataclasses
import functools
import re
import signal
from collections.abc import Callable, Sequence

from harness._util.text import indent, name_ranks, ranks_by_value, shorten
from harness.driver import stacks
from harness.errors import CollectiveMismatch, Deadlock, Interrupted, RankCrash, Severity, add_note
from harness.wire import frames
from harness.wire.failures import Failure

# How gloo, NCCL and the store say that the other end has gone.
_GLOO_LOST_PEER = re.compile(
    r"Application timeout caused pair closure|gloo.*(Connection (closed|reset) by peer|Broken pipe"
    r"|Connection refused|Socket (unexpectedly )?closed)"
)
_LOST_PEER = re.compile(
    r"Connection (reset by peer|was likely closed)|Broken pipe|remote process exited"
    r"|ncclRemoteError"
)
_INTERRUPTS = (Interrupted.__name__, KeyboardInterrupt.__name__)
_MAX_OTHERS = 8


@dataclasses.dataclass
class Outcome:
    """How one rank's part of one task ended. The supervisor fills it in."""

    rank: int
    result: object = None
    failure: Failure | None = None
    death: str | None = None  # how the process ended, if it did so by itself
    stopped: bool = False  # the driver ended it
    stack: list[frames.Frame] = dataclasses.field(default_factory=list)
    in_flight: Failure | None = None  # what it had raised when the driver ended it
    late: bool = False  # it ended after the driver had begun to close connections

    @property
    def returned(self) -> bool:
        return not (self.failure or self.death or self.stopped)

    @functools.cached_property
    def error(self) -> BaseException:
        if self.failure is not None:
            return self.failure.rebuild()
        crash = RankCrash(f"rank {self.rank} {self.death}")
        located = [
            frames.locate(f.filename, f.line)._replace(function=f.function) for f in self.stack
        ]
        return crash.with_traceback(frames.rebuild(located))

    @property
    def lost_a_peer(self) -> bool:
        return self.failure is not None and _is_effect(self.failure)

    def record(self, failure: Failure | None) -> None:
        """Record the rank's failure.

        A collective in a ``finally`` block fails for want of peers, but its context counts.
        """
        earlier = failure
        while earlier is not None and (_is_effect(earlier) or earlier.type_name in _INTERRUPTS):
            earlier = earlier.cause or earlier.context
        if self.stopped:
            self.in_flight = earlier
        else:
            self.failure = earlier or failure
            vars(self).pop("error", None)

    @property
    def summary(self) -> str:
        if self.failure is None:
            return str(self.death)
        return f"{self.failure.type_name}: {shorten(self.failure.message, 2000)}"

    @property
    def where(self) -> str:
        return stacks.show(self.failure.frames if self.failure else self.stack)


def _is_effect(failure: Failure) -> bool:
    """Whether this says only that a peer has gone, perhaps wrapped with ``raise ... from``."""
    if failure.type_name == "PeerLeft" or (failure.cause and _is_effect(failure.cause)):
        return True
    if failure.members:
        return all(map(_is_effect, failure.members))
    if failure.type_name in ("DistNetworkError", "DistBackendError", "DistStoreError"):
        return bool(_LOST_PEER.search(failure.message) or _GLOO_LOST_PEER.search(failure.message))
    return failure.type_name == "RuntimeError" and bool(_GLOO_LOST_PEER.search(failure.message))


def describe_death(exit_code: int | None) -> str:
    if exit_code is None:
        return "died with the fork server that started it"
    if exit_code >= 0:
        return f"exited with status {exit_code} before its work was done"
    try:
        name = signal.Signals(-exit_code).name
    except ValueError:
        name = f"signal {-exit_code}"
    hint = " (no stack; the system sends it when memory runs out)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def root_cause(
    outcomes: Sequence[Outcome],
    diagnosis: BaseException | None,
    severity: Callable[[BaseException], Severity],
    *,
    peers_already_lost: bool,
) -> BaseException | None:
    """The exception to raise, with the other ranks' fates in its notes; None if all went well.

    ``diagnosis`` is the driver's own finding, such as a timeout. The choice must not depend on
    which rank was quicker, or Hypothesis would see one bug as flaky.
    """
    if isinstance(diagnosis, CollectiveMismatch | Deadlock):
        # Whether a rank in a ``finally`` block saw the mismatch or was stopped there is a race.
        outcomes = [Outcome(o.rank, failure=o.in_flight) if o.in_flight else o for o in outcomes]
    ended_badly = [o for o in outcomes if (o.failure or o.death) and not o.stopped]
    causes = [o for o in ended_badly if not o.lost_a_peer]
    if not (causes or diagnosis or peers_already_lost):
        causes = ended_badly
    # A failure that some rank had before any connection was closed is no effect of closing them.
    on_time = {(o.summary, o.where) for o in causes if not o.late}
    late = {o.rank for o in causes if (o.summary, o.where) not in on_time}
    causes.sort(key=lambda o: (-severity(o.error), o.rank in late, o.failure is not None, o.rank))
    if causes and (
        diagnosis is None
        or (severity(causes[0].error) >= severity(diagnosis) and causes[0].rank not in late)
    ):
        error = causes[0].error
        if not severity(error):
            return error
        _note_ranks(error, [o for o in causes if severity(o.error)], len(outcomes))
        early = {o.rank: o.summary for o in causes if not severity(o.error)}
        for summary, ranks in ranks_by_value(early).items():
            add_note(error, f"Meanwhile, {name_ranks(ranks)} left early: {summary}")
        if diagnosis is not None:
            add_note(error, f"Also {type(diagnosis).__name__}: {diagnosis}")
    elif diagnosis is not None:
        _note_errors_in_flight(diagnosis, outcomes, causes)
        return diagnosis
    else:
        return None

    if lost := [o.rank for o in ended_badly if o not in causes]:
        add_note(error, f"As a result, {name_ranks(lost)} lost the connection to a peer.")
    running = {o.rank: o.where for o in outcomes if o.stopped}
    for where, ranks in ranks_by_value(running).items():
        place = f" at:\n{indent(where)}" if where else "."
        add_note(error, f"Still running, {name_ranks(ranks)} had to be stopped{place}")
    return error


def _note_errors_in_flight(
    diagnosis: BaseException, outcomes: Sequence[Outcome], causes: Sequence[Outcome]
) -> None:
    handled = {
        o.rank: f"{failure.type_name}: {failure.message}\n{indent(stacks.show(failure.frames))}"
        for o in outcomes
        if (failure := o.failure if o in causes else o.in_flight)
    }
    for text, ranks in ranks_by_value(handled).items():
        add_note(diagnosis, f"At the time, {name_ranks(ranks)} had raised {text}")


def _note_ranks(error: BaseException, causes: list[Outcome], size: int) -> None:
    merged = ranks_by_value({o.rank: (o.summary, o.where) for o in causes})
    root = causes[0]
    twins = merged.pop((root.summary, root.where))
    if root.failure is not None:
        add_note(error, f"Raised on {name_ranks(twins)} of {size}.")
    else:
        error.args = (f"{name_ranks(twins)} of {size}: the process {root.death}",)
    for (summary, where), ranks in list(merged.items())[:_MAX_OTHERS]:
        if where == root.where:
            add_note(error, f"At the same place on {name_ranks(ranks)}: {summary}")
        else:
            add_note(error, f"Also on {name_ranks(ranks)}: {summary}\n{indent(where)}")
    if rest := [rank for ranks in list(merged.values())[_MAX_OTHERS:] for rank in ranks]:
        add_note(error, f"Further failures on {name_ranks(rest)}.")
