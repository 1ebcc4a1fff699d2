"""Running the command so that neither it nor its caller can tell that we stand between them."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NoReturn

import psutil

from harness._util import host_memory

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_WITNESS_SECONDS = 0.2
_GRACE_SECONDS = 2.0
_PR_SET_CHILD_SUBREAPER = 36


class Child:
    """The command. It shares our process group, and so the terminal and the shell's job control."""

    def __init__(self) -> None:
        self.was_told_to_end = False
        self.wake_up, self._waker = socket.socketpair()
        """Readable once a signal has come, or a child has ended."""
        for end in (self.wake_up, self._waker):
            end.setblocking(False)
        self._signals: list[int] = []

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        if sys.platform == "linux":  # so that orphans stay our descendants, and can be found
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # as by nohup, which must carry over
                signal.signal(number, self._note_signal)
        self._witness = _start_witness()
        self._process = subprocess.Popen(command, env=environment, close_fds=False)

    def poll(self) -> int | None:
        """Pass signals on. Returns the status as ``subprocess`` has it, once there is one."""
        with contextlib.suppress(BlockingIOError):
            self.wake_up.recv(4096)
        while self._signals:
            self._pass_on(self._signals.pop(0))
        self._reap_orphans()
        return self._process.poll()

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
        self._process.wait()
        return True

    def close(self, *, ends_descendants: bool) -> None:
        self._witness.communicate()
        if ends_descendants:
            _end_descendants()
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
            self._process.send_signal(number)
        else:
            self._witness.communicate()
            self._witness = _start_witness()

    def _reap_orphans(self) -> None:
        own = (self._process.pid, self._witness.pid)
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
