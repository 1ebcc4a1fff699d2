"""Watching one task until every rank has ended it, one way or another."""

import selectors
import signal
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from harness import protocol
from harness._util.fault_plans import PlannedFault
from harness._util.text import name_ranks, ranks_by_value
from harness.collectives.in_driver.monitor import Monitor, RankStates, Stranded
from harness.collectives.messages import CallTensors, Injecting, TimedOut
from harness.driver import console, lateness, probes, stacks
from harness.driver.clock import Clock
from harness.driver.listener import Listener
from harness.driver.outcomes import Outcome, describe_death
from harness.driver.process import STREAMS, RankProcess
from harness.errors import (
    Deadlock,
    HarnessError,
    NodeLost,
    PeerLeft,
    PicklingError,
    RankTimeout,
    Severity,
    add_note,
)
from harness.wire import messages
from harness.wire.frames import Frame

START_UP_SECONDS = 300.0
_TICK = 0.02
_LONGEST_TICK = 0.1
# Ranks that fail alike do so moments apart, and closing connections costs the warm pool. With the
# ledger on, a rank that waits for a failed one shows at once, so the timer is only a last resort.
_HANG_UP_AFTER = {False: 0.25, True: 1.0}
# After a failure, the other ranks get this long to add their own.
_STRAGGLER_SECONDS = 2.0
_UNWIND_SECONDS = 0.25
_KILL_SECONDS = 30.0


class Supervisor:
    """Lives in the driver for one task. It reads the ranks' messages, and stops them if it must."""

    def __init__(
        self,
        processes: Sequence[RankProcess],
        selector: selectors.BaseSelector,
        listener: Listener,
        timeout: float,
        monitor: Monitor,
        can_hang_up: bool,
    ) -> None:
        self.outcomes = [Outcome(process.rank) for process in processes]
        self.health: dict[int, protocol.Health] = {}
        self.diagnosis: BaseException | None = None
        self.hung_up: set[int] = set()
        self.saw_late_import = False
        self.injected: list[PlannedFault] = []
        self._overdue: tuple[int, TimedOut] | None = None
        self._processes = processes
        self._selector = selector
        self._listener = listener
        self._handlers = {**monitor.handlers(), **listener.handlers}
        self._timeout = timeout
        self._monitor = monitor
        self._can_hang_up = can_hang_up
        self._began = time.monotonic()
        self._next_check = self._began + _TICK
        self._present = {process.rank for process in processes if not process.dead}
        self._running = set(self._present)
        self._gathering: dict[int, protocol.Gather] = {}
        self._warnings: dict[protocol.Warned, None] = {}
        self._clock = Clock()
        self._first_exit: float | None = None
        self._first_failure: float | None = None
        self._stopping = False
        self._turns = console.DebuggerQueue()

    def run(self, task_for: Callable[[int], messages.Pieces]) -> None:
        try:
            for rank in sorted(self._running):
                self._processes[rank].stack_text.clear()
                self._processes[rank].send(*task_for(rank))
            while self._running:
                self._pump(tick := self._tick())
                if self._turns.waiting:
                    self._serve_debugger()
                elif self._running and time.monotonic() >= self._next_check:
                    self._check_progress()
                    self._next_check = time.monotonic() + tick / 2
        except BaseException as error:  # Ctrl-C, or another plugin's timeout
            if not (self._turns.waiting or isinstance(error, KeyboardInterrupt | NodeLost)):
                for line in stacks.describe(self._record_stacks()):
                    add_note(error, line)
            self._stop()
            raise
        finally:
            self._drain()
            self._listener.output.flush()
        self._show_warnings()
        self.diagnosis = self._monitor.mismatch(()) or self._monitor.wrong_result or self.diagnosis

    def _tick(self) -> float:
        """Return the seconds until the next look at the ranks.

        Looking at a long task as often as at a short one would take cores from its ranks.
        """
        if self._first_exit or self._turns.waiting:
            return _TICK
        return min(_LONGEST_TICK, max(_TICK, (time.monotonic() - self._began) / 5))

    # Events

    def _pump(self, seconds: float) -> bool:
        events = self._selector.select(seconds)
        for key, mask in events:
            process, source = key.data
            if mask & selectors.EVENT_WRITE:
                process.flush()
            if mask & selectors.EVENT_READ:
                self._read(process, source)
        return bool(events)

    def _drain(self) -> None:
        """Take the output written before the last Done. A thread may write for ever, so not all."""
        for _ in range(4):
            if not self._pump(0):
                return

    def _read(self, process: RankProcess, source: str) -> None:
        if source == "channel":
            for message in process.read_messages():
                self._handle(process, message)
        elif source == "stacks":
            process.read_stacks()
        elif source in STREAMS:
            if data := process.read(source):
                self._listener.output.write(process.rank, source, data)
        else:
            was_dead = process.dead
            process.read_lifeline()
            if process.dead and not was_dead:
                self._record_death(process)

    def _handle(self, process: RankProcess, message: object) -> None:
        rank, kind = process.rank, type(message)
        if own := _OWN_HANDLERS.get(kind):
            own(self, rank, message)
        elif (handler := self._handlers.get(kind)) is None:
            raise HarnessError(f"rank {rank} sent a message that nothing here takes: {message!r}")
        elif isinstance(message, messages.Question):
            try:
                answer = messages.Answer(handler(rank, message))
            except Exception as error:
                answer = messages.Answer(error=error)
            process.send(messages.encode(answer))
        elif isinstance(message, CallTensors):
            with self._clock.held():  # recomputing is not the test's time
                handler(rank, message)
        else:
            handler(rank, message)

    def _on_done(self, rank: int, done: protocol.Done) -> None:
        self.health[rank], outcome = done.health, self.outcomes[rank]
        outcome.result = done.result
        outcome.record(done.failure)
        self._ended(outcome)

    def _on_failing(self, rank: int, failing: protocol.Failing) -> None:
        (outcome := self.outcomes[rank]).record(failing.failure)
        if not outcome.stopped:
            self._note_failure(outcome)

    def _on_gather(self, rank: int, gather: protocol.Gather) -> None:
        self._gathering[rank] = gather
        self._settle_gather()

    def _on_prompt(self, rank: int, prompt: protocol.Prompt) -> None:
        self._turns.waiting[rank] = prompt
        self._clock.hold(rank)

    def _on_warning(self, rank: int, warned: protocol.Warned) -> None:
        self._warnings[warned] = None

    def _on_pause(self, rank: int, pause: messages.Pause) -> None:
        (self._clock.hold if pause.is_paused else self._clock.release)(rank)

    def _on_late_import(self, rank: int, _: messages.ImportedLate) -> None:
        self.saw_late_import = True

    def _on_injecting(self, rank: int, injecting: Injecting) -> None:
        self.injected.append(injecting.fault)
        self._processes[rank].send(messages.encode(messages.Answer(True)))

    def _on_timed_out(self, rank: int, notice: TimedOut) -> None:
        self._overdue = self._overdue or (rank, notice)

    @property
    def _sacrificed(self) -> set[int]:
        """The ranks that the test has had killed, or stalled for ever. That is no failure."""
        return {fault.rank for fault in self.injected if fault.ends_rank}

    def _serve_debugger(self) -> None:
        self._drain()
        self._listener.output.flush()
        read = self._listener.handlers.get(protocol.Prompt, console.read_command)
        if self._turns.waiting and (served := self._turns.serve(read, self._runs_a_command)):
            rank, line = served
            self._processes[rank].send(messages.encode(messages.Answer(line)))
            self._clock.release(rank)

    def _runs_a_command(self, rank: int) -> bool:
        """Whether the rank runs a debugger's command that will end without another rank's help."""
        needs_peers = rank in self._gathering or self._monitor.may_be_waiting(rank)
        return self._clock.is_held_by(rank) and not needs_peers

    def _record_death(self, process: RankProcess) -> None:
        for source in ("channel", "stacks"):
            self._read(process, source)
        outcome = self.outcomes[process.rank]
        if process.rank in self._present - self._sacrificed and not (
            outcome.stopped or outcome.failure
        ):
            outcome.death = describe_death(process.exit_code)
            outcome.stack = stacks.trim(next(iter(process.threads()), []))
        self._ended(outcome)

    def _ended(self, outcome: Outcome) -> None:
        self._running.discard(outcome.rank)
        self._gathering.pop(outcome.rank, None)
        self._turns.waiting.pop(outcome.rank, None)
        self._clock.release_all(outcome.rank)
        outcome.late = bool(self.hung_up - {outcome.rank}) or self._stopping
        if outcome.failure or outcome.death:
            self._first_exit = self._first_exit or self._clock.now()
            self._note_failure(outcome)
        self._settle_gather()

    def _note_failure(self, outcome: Outcome) -> None:
        if self._first_failure or outcome.lost_a_peer:
            return
        # After an expected failure, as after a skip, the others run on: one may yet really fail.
        if outcome.death or self._listener.severity(outcome.error) is Severity.FAILURE:
            self._first_failure = self._clock.now()

    def _settle_gather(self) -> None:
        if not self._gathering:
            return
        absent = [outcome for outcome in self.outcomes if outcome.rank not in self._running]
        if len(self._gathering) == len(self.outcomes):
            answer = messages.Answer(
                [self._gathering[rank].value for rank in sorted(self._gathering)]
            )
        elif absent or self._stopping:
            answer = messages.Answer(error=PeerLeft())
            whole = len(self._present) == len(self.outcomes) and not self._stopping
            if whole and all(outcome.returned for outcome in absent):
                self.diagnosis = self.diagnosis or Deadlock(
                    f"{name_ranks(o.rank for o in absent)} returned without calling world.gather "
                    "(which the all-rank checks also call), so the others would wait for ever. "
                    "Call it on every rank."
                )
        else:
            return
        data = messages.encode(answer)
        for rank, gather in self._gathering.items():
            is_told = gather.wants_all or answer.error is not None
            self._processes[rank].send(data if is_told else messages.encode(messages.Answer([])))
        self._gathering.clear()

    # Deciding when to intervene

    def _check_progress(self) -> None:
        now = self._clock.now()
        if self._overdue is not None:
            threads = self._record_stacks()
            self.diagnosis = self.diagnosis or lateness.watchdog_error(*self._overdue, threads)
            self._stop()
            return
        if self._check_collectives():
            return
        if self._running <= self._sacrificed:
            for rank in self._running:
                self._processes[rank].kill()
        if self._first_exit and now > self._first_exit + _HANG_UP_AFTER[self._monitor.is_on]:
            self._hang_up_ended_ranks()
        if self._first_failure and now > self._first_failure + _STRAGGLER_SECONDS:
            self._record_stacks()
            self._stop()
        elif now > self._timeout or self._clock.stood_for() > START_UP_SECONDS:
            threads = self._record_stacks()
            if self._running and self.diagnosis is None:
                self.diagnosis = RankTimeout(self._describe_timeout(threads))
            self._stop()

    def _check_collectives(self) -> bool:
        """Ask the monitor for a fault, and return whether the task was stopped."""
        failed = [o.rank for o in self.outcomes if o.rank not in self._running and not o.returned]
        failed += self._sacrificed - self._running
        states = RankStates(self._running, self._gathering.keys(), failed)
        finding = self._monitor.check(states, self._probe)
        if isinstance(finding, Stranded):
            self._hang_up_ended_ranks()
            for rank in finding.in_new_group:
                self.outcomes[rank].stopped = True
                self._processes[rank].kill()
            if not self._can_hang_up and self._running <= {*finding.ranks}:
                self._first_failure = self._first_failure or self._clock.now()  # to stop them soon
        elif finding is not None:
            self.diagnosis = finding
            self._stop()
            return True
        return False

    def _probe(self, ranks: Collection[int], unconfirmed: Collection[int]) -> bool:
        # A message that has not been read yet may be the one that ends a rank's wait.
        return probes.are_blocked(self._processes, ranks, unconfirmed) and not any(
            key.data[1] in ("channel", "lifeline") for key, _ in self._selector.select(0)
        )

    def _hang_up_ended_ranks(self) -> None:
        for outcome in self.outcomes:
            idle = outcome.rank not in self._running
            if idle and outcome.rank not in self.hung_up:
                self.hung_up.add(outcome.rank)
                self._processes[outcome.rank].send(messages.encode(protocol.HangUp()))

    def _record_stacks(self) -> dict[int, list[list[Frame]]]:
        """Ask the running ranks where they are. Returns each one's threads."""
        dumps = probes.dump_stacks([self._processes[rank] for rank in self._running])
        for rank, threads in dumps.items():
            self.outcomes[rank].stack = stacks.trim(threads[0]) if threads else []
        return dumps

    def _describe_timeout(self, threads: dict[int, list[list[Frame]]]) -> str:
        limit = f"{self._timeout:g} s"
        if self._clock.now() <= self._timeout:
            limit = f"{START_UP_SECONDS:g} s of imports, or of one debugger command"
        lines = [f"{name_ranks(self._running)} did not finish within {limit}."]
        lines += stacks.describe(threads)
        ended = {o.rank: o for o in self.outcomes if o.rank not in self._running}
        fates = {rank: "returned" if o.returned else o.summary for rank, o in ended.items()}
        for fate, ranks in ranks_by_value(fates).items():
            lines.append(f"Already ended, {name_ranks(ranks)}: {fate}")
        lines.append("If the work is only slow, raise the timeout option.")
        return "\n".join(lines)

    def _stop(self) -> None:
        """Interrupt the running ranks, which lets their clean-up run, and kill those that stay."""
        self._stopping = True
        for rank in self._running:
            self.outcomes[rank].stopped = self.outcomes[rank].failure is None
            self._processes[rank].signal(signal.SIGINT)
        for rank in self._running:  # afterwards, so that each rank wakes up to its interrupt
            self._processes[rank].signal(protocol.HANG_UP_SIGNAL)
            self.hung_up.add(rank)
        self._settle_gather()
        for rank in self._turns.waiting:
            self._processes[rank].send(messages.encode(messages.Answer(error=PeerLeft())))
        give_up = time.monotonic() + _UNWIND_SECONDS
        while self._running and time.monotonic() < give_up:
            self._hang_up_ended_ranks()
            self._pump(_TICK)
        self._hang_up_ended_ranks()
        for rank in self._running:
            self._processes[rank].kill()
        give_up = time.monotonic() + _KILL_SECONDS
        while self._running and time.monotonic() < give_up:
            self._pump(_TICK)
        self._running.clear()

    def _show_warnings(self) -> None:
        """Show each warning once, however many ranks gave it.

        They have applied the filters already.
        """
        for warned in self._warnings:
            try:
                kind = warned.category.open()
                message = kind.__new__(kind, warned.text)
            except (PicklingError, TypeError):
                kind, message = UserWarning, UserWarning(warned.text)
            warnings.showwarning(message, kind, warned.filename, warned.line)


# Gather and Prompt are answered later, once all ranks have asked or the terminal is free.
_OWN_HANDLERS: dict[type, Callable[[Supervisor, int, Any], None]] = {
    protocol.Done: Supervisor._on_done,
    protocol.Failing: Supervisor._on_failing,
    Injecting: Supervisor._on_injecting,
    TimedOut: Supervisor._on_timed_out,
    protocol.Gather: Supervisor._on_gather,
    protocol.Prompt: Supervisor._on_prompt,
    protocol.Warned: Supervisor._on_warning,
    messages.ImportedLate: Supervisor._on_late_import,
    messages.Pause: Supervisor._on_pause,
}
