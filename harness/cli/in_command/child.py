"""Running the command so that neither it nor its caller can tell that we stand between them."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NoReturn

import psutil

from harness._util import host_memory
from harness.cli.in_command import nodes

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_WITNESS_SECONDS = 0.2
_GRACE_SECONDS = 2.0
_PR_SET_CHILD_SUBREAPER = 36


class Child:
    """The command, as each node or rank. It shares our process group, and so job control."""

    def __init__(self) -> None:
        self.was_told_to_end = False
        self.wake_up, self._waker = socket.socketpair()
        """Readable once a signal has come, or a child has ended."""
        for end in (self.wake_up, self._waker):
            end.setblocking(False)
        self._signals: list[int] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._relays: list[threading.Thread] = []
        self._failure: tuple[int, float] | None = None  # the first copy to fail, and when

    def start(
        self, command: Sequence[str], environments: Sequence[Mapping[str, str]], *, labels: bool
    ) -> None:
        """Start a copy in each environment. With ``labels``, their output names them as nodes."""
        if sys.platform == "linux":  # so that orphans stay our descendants, and can be found
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # as by nohup, which must carry over
                signal.signal(number, self._note_signal)
        self._witness = _start_witness()
        pipe = subprocess.PIPE if labels and len(environments) > 1 else None
        for node, variables in enumerate(environments):
            stdin = subprocess.DEVNULL if node else None
            process = subprocess.Popen(
                command, stdin=stdin, stdout=pipe, stderr=pipe, env=variables, close_fds=False
            )
            self._processes.append(process)
            if process.stdout and process.stderr:
                self._relays.append(nodes.relay(node, process.stdout, 1))
                self._relays.append(nodes.relay(node, process.stderr, 2))

    @property
    def stopped_for(self) -> int | None:
        """The copy whose failure has ended the command while others still ran."""
        is_running = any(each.returncode is None for each in self._processes)
        return self._failure[0] if self._failure and is_running else None

    def poll(self) -> int | None:
        """Pass signals on. Returns the status as ``subprocess`` has it, once there is one."""
        with contextlib.suppress(BlockingIOError):
            self.wake_up.recv(4096)
        while self._signals:
            self._pass_on(self._signals.pop(0))
        self._reap_orphans()
        statuses = [each.poll() for each in self._processes]
        if self._failure is None and any(statuses):
            self._failure = [*map(bool, statuses)].index(True), time.monotonic()
        if self._failure is None:
            return None if None in statuses else 0
        node, since = self._failure
        # The others may be about to fail too, and to say why.
        is_over = None not in statuses or time.monotonic() > since + _GRACE_SECONDS
        return statuses[node] if is_over else None

    def end_if_too_large(self) -> bool:
        """Kill the command if it is about to fill the machine, and say whether that was done.

        Ranks look before they take memory, but several may take the last of it at once.
        """
        if (room := host_memory.available()) > host_memory.MARGIN // 2:
            return False
        family = psutil.Process().children(recursive=True)
        if sum(map(_resident, family)) < max(4 * room, 2**30):  # so others are the cause
            return False
        for process in family:
            if process.pid != self._witness.pid:
                _signal(process, signal.SIGKILL)
        for node in self._processes:
            node.wait()
        return True

    def close(self, *, ends_descendants: bool) -> None:
        self._witness.communicate()
        if ends_descendants or self.stopped_for is not None:
            _end_descendants()
        give_up = time.monotonic() + _GRACE_SECONDS  # a process that lives on may hold a pipe
        for relay in self._relays:
            relay.join(max(0, give_up - time.monotonic()))
        signal.set_wakeup_fd(-1)
        self.wake_up.close()
        self._waker.close()

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.was_told_to_end |= number in _ENDING
        self._signals.append(number)

    def _pass_on(self, number: int) -> None:
        """Send a signal on to the command, unless the whole group got it, as with Ctrl-C.

        A second would interrupt the clean-up.
        """
        try:
            self._witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            for process in self._processes:
                process.send_signal(number)
        else:
            self._witness.communicate()
            self._witness = _start_witness()

    def _reap_orphans(self) -> None:
        own = [each.pid for each in (*self._processes, self._witness)]
        with contextlib.suppress(ChildProcessError):
            while sys.platform == "linux":
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended is None or ended.si_pid in own:
                    return
                os.waitpid(ended.si_pid, 0)


def _start_witness() -> "subprocess.Popen[bytes]":
    """A process of our group that any signal kills, to tell whether one was sent to us alone."""
    nowhere = subprocess.DEVNULL
    command = ["/bin/sh", "-c", "ulimit -c 0; read nothing"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, env={})


def _end_descendants() -> None:
    """Terminate, and then kill, the processes that the command has left.

    Launchers give their ranks sessions of their own, where Ctrl-C does not reach.
    """
    number = signal.SIGTERM
    while left := [p for p in psutil.Process().children(recursive=True) if _signal(p, number)]:
        psutil.wait_procs(left, _GRACE_SECONDS)
        number = signal.SIGKILL


def _resident(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0


def _signal(process: psutil.Process, number: int) -> bool:
    with contextlib.suppress(psutil.Error):
        process.send_signal(number)
        return True
    return False


def exit_like(status: int) -> NoReturn:
    """Exit as the command did, by its signal if it died of one.

    A shell stops a script or a loop only if its child has died of the signal.
    """
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would overwrite the command's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)
