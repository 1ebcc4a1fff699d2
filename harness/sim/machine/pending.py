"""Work that has been launched and has yet to run: collectives, and the ops queued behind them.

An op usually runs at its launch. A collective cannot, since it needs its peers, so its buffers are
*pending* until it ends. Whatever touches them next must wait, or become a task in its turn.
"""

import collections
import contextlib
import copy
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import torch

from harness._compat.autograd import unobserved
from harness._util import regions
from harness.collectives.buffers import Index, Use
from harness.sim.machine.activity import activity
from harness.sim.machine.clocks import Clock, Launch
from harness.sim.machine.observers import Touch

AUTOCAST_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_PATIENCE = 0.1  # seconds that an op waits for a late peer, since queueing it doubles its cost
_LOOK_SECONDS = 0.01
_MOST_AHEAD = 1024  # launches that the host can be ahead of a GPU, as on CUDA
_MOST_HELD = 2**30  # bytes, which a GPU would reuse in the order of its stream
_numbers = itertools.count()


class Task:
    """One piece of such work. A subclass says how to wait for it."""

    launch: Launch | None = None
    error: BaseException | None = None  # its own, or that of a task before it
    nbytes = 0  # of the host's memory, which it holds until it is over
    is_over = False
    is_late = False  # an op has given up waiting for it
    is_buffered = False  # so the GPU is done with it, though its peer has yet to take it

    def __init__(self, uses: list[Use], after: Sequence["Task"]) -> None:
        self.number, self.uses, self.after = next(_numbers), uses, after

    def wait(self, seconds: float | None = None) -> bool:
        """Return whether it is over, and raise nothing. Any thread may call it."""
        raise NotImplementedError

    def block(self) -> None:
        """Wait as the program, and raise its error unless the program has had that."""
        self.wait()
        if self.is_failing:
            assert self.error is not None
            vars(self.error)["was_raised"] = True
            raise copy.copy(self.error)  # whose traceback must not keep the program's frames alive

    @property
    def is_failing(self) -> bool:
        return self.error is not None and not hasattr(self.error, "was_raised")

    def has_ended(self) -> bool:
        """Whether the program is known to be free to go on. It is called under a lock."""
        return self.is_over and not self.is_failing

    def refresh(self) -> None:
        """Notice it if it is over, where that is cheap."""

    def wait_for_peers(self, seconds: float) -> bool:
        """Like ``wait``, but the clock stops while another process runs a simulated kernel."""
        while not self.wait(step := min(seconds, _LOOK_SECONDS)):
            seconds -= 0 if activity.is_busy_elsewhere() else step
            if seconds <= 0:
                return False
        return True

    def end(self) -> None:
        errors = (each.error for each in self.after if each.is_failing)
        self.error, self.after, self.is_over = next(errors, self.error), (), True
        if self.error is None:
            pending.forget(self)


class Queued(Task):
    """A function that a thread calls once the tasks before it are over."""

    def __init__(self, run: Callable[[], object], uses: list[Use], after: Sequence[Task]) -> None:
        super().__init__(uses, after)
        self._run = [run]
        self._unfinished = threading.Lock()  # an Event's wait would pass for an idle thread's
        self._unfinished.acquire()

    def wait(self, seconds: float | None = None) -> bool:
        if not self.is_over and self._unfinished.acquire(True, -1 if seconds is None else seconds):
            self._unfinished.release()
        return self.is_over

    def run(self) -> None:
        for earlier in self.after:
            earlier.wait()
        try:
            self._run.pop()()
        except Exception as error:
            self.error = error.with_traceback(None)
        self.end()
        self._unfinished.release()


class Pending:
    """A process's tasks. The caller of a method that waits is the program's thread."""

    def __init__(self) -> None:
        self.tasks: dict[Task, None] = {}  # all that may not have ended, oldest first
        self._on_streams: dict[Task, None] = {}  # those that a wait for their stream covers
        self._ahead = collections.deque[Task]()
        self._held = 0
        self._index = Index[Task]()
        self._lines: dict[Hashable, collections.deque[Queued]] = {}
        self._until_pruning = 64
        self._lock = threading.RLock()
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        # They are used again, since torch leaks some memory for each that has called gloo.
        self._unserved, self._idle_threads = SimpleQueue[Hashable](), 0

    def add(self, task: Task, storages: Iterable[Any] = ()) -> None:
        """Track a task. Its uses lie in those CPU storages."""
        for storage in storages:
            storage.was_pending = True
        with self._lock:
            self.tasks[task] = None
            if task.uses:
                self._index.add(task)
            self._until_pruning -= 1
        if self._until_pruning <= 0:
            self._until_pruning = 64 + len(self.unended(self.tasks))

    def queue(self, line: Hashable, task: Queued) -> None:
        """Run the task after those in its line. One line for all would invent hangs."""
        with self._lock:
            if queued := self._lines.setdefault(line, collections.deque()):
                task.after = [*task.after, queued[-1]]
            queued.append(task)
            if len(queued) > 1:
                return
            self._unserved.put(line)
            if self._idle_threads:
                self._idle_threads -= 1
            else:
                with unobserved():
                    threading.Thread(target=self._serve_lines, daemon=True).start()

    def has_queue(self, line: Hashable) -> bool:
        return line in self._lines

    def _serve_lines(self) -> None:
        while True:
            self._serve(self._unserved.get())

    def _serve(self, line: Hashable) -> None:
        queued = self._lines[line]
        with as_a_kernel():
            while True:
                queued[0].run()
                with self._lock:
                    queued.popleft()
                    if not queued:
                        del self._lines[line]
                        self._idle_threads += 1
                        return

    def put_on_stream(self, task: Task, launch: Launch | None) -> None:
        task.launch = launch
        with self._lock:
            if launch is not None and task in self.tasks:
                self._on_streams[task] = None

    def go_past(self, task: Task) -> None:
        """Let the host go on without waiting for the task, unless it is too far ahead."""
        with self._lock:
            (ahead := self._ahead).append(task)
            self._held += task.nbytes
            oldest = []
            while ahead and (
                ahead[0].is_over or len(ahead) > _MOST_AHEAD or self._held > _MOST_HELD
            ):
                self._held -= (first := ahead.popleft()).nbytes
                oldest += [] if first.is_over else [first]
        self.finish(oldest)

    def forget(self, task: Task) -> None:
        with self._lock:
            self.tasks.pop(task, None)
            self._on_streams.pop(task, None)

    def settle(self) -> None:
        """Between tests: leave what has not ended to itself."""
        with self._lock:
            self.tasks.clear()
            self._on_streams.clear()
            self._ahead.clear()
            self._held = 0
            self._index = Index()

    def conflicts(self, uses: list[Use]) -> list[Task]:
        """Find the tasks that must end before memory can be used so."""
        if not (uses and self.tasks):
            return []
        with self._lock:
            users = self._index.users(uses)
        return self.unended(users)

    def before(self, touches: Sequence[Touch]) -> list[Task]:
        """Like ``conflicts``, and quick for memory that no task has ever used."""
        marked = [each for each in touches if hasattr(_bytes_of(each[0]), "was_pending")]
        return self.conflicts(uses_in(marked))

    def unended(self, tasks: Iterable[Task]) -> list[Task]:
        left = []
        for task in tuple(tasks):
            task.refresh()
            if task.has_ended():
                self.forget(task)
            else:
                left.append(task)
        return left

    def covered_by(self, work: Clock, *, with_buffered: bool = False) -> list[Task]:
        """Find the tasks that a wait for that work is a wait for, and perhaps all buffered ones."""
        return self.unended(
            task
            for task in tuple(self._on_streams)
            if (with_buffered if task.is_buffered else task.launch and task.launch.is_before(work))
        )

    def finish(self, tasks: Sequence[Task]) -> None:
        """Block until they are over. The oldest goes first, so that a hang shows at its cause."""
        if not tasks:
            return
        found, fresh = set(tasks), list(tasks)
        while fresh:
            earlier = [each for each in fresh.pop().after if each not in found]
            found.update(earlier)
            fresh += earlier
        with activity.pausing():
            for task in sorted(found, key=lambda each: each.number):
                task.block()

    def finish_soon(self, tasks: Sequence[Task]) -> bool:
        """Finish them, unless a peer is late. One that is only computing is waited for."""
        with activity.pausing():
            for task in tasks:
                if not (task.wait(0) if task.is_late else task.wait_for_peers(_PATIENCE)):
                    task.is_late = True
                    return False
        self.finish([task for task in tasks if task.is_failing])
        return True


@contextlib.contextmanager
def as_a_kernel() -> Iterator[None]:
    """Hide the block from the program's modes. Its tensors may have been made in inference mode."""
    with unobserved(), torch.inference_mode(), torch._C._ExcludeDispatchKeyGuard(AUTOCAST_CPU):
        yield


def _bytes_of(block: Any) -> Any:
    """Return a device's block's CPU storage. A pinned block answers for itself."""
    return getattr(block, "host", block)


def uses_in(touches: Iterable[Touch]) -> list[Use]:
    uses = []
    for block, region, is_write in touches:
        start, end = regions.span(regions.view_of(region))
        if start < end:
            address = _bytes_of(block).data_ptr()
            uses.append(((address + start, address + end), is_write))
    return uses


pending = Pending()
