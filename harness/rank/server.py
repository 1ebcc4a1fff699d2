"""The fork server: it imports torch once, then starts, reaps and outlives every rank.

It never computes and never touches CUDA, either of which would make forking unsafe. Each rank has
a lifeline socket to the driver. The server writes the rank's pid and later its exit code there,
and kills the rank when the driver closes it. So no rank survives its driver, however that died.

A template is a copy of the server that has also prepared one kind of device, so that its ranks need
not each do that. It dies with the server.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

import psutil

from harness.rank import preparation
from harness.wire import messages
from harness.wire.bootstrap import Request, python_command

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MAX_DESCRIPTORS = 16
_tried: set[str] = set()  # the modules that have been preloaded


def main(driver_descriptor: int) -> NoReturn:
    server = _Server(socket.socket(fileno=driver_descriptor))
    try:
        server.serve_requests()
    except BaseException:
        traceback.print_exc()
    finally:
        server.stop_everything()
        atexit._run_exitfuncs()
        os._exit(0)  # unloading torch takes longer than everything above


class _Server:
    """The fork server's loop, and the lifelines of the ranks that it has started."""

    def __init__(self, driver: socket.socket) -> None:
        self._driver = driver
        self._parent_pid = os.getppid()
        self._lifelines: dict[int, socket.socket] = {}
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector = selectors.PollSelector()  # unlike epoll, it shares nothing with a child
        self._selector.register(driver, selectors.EVENT_READ)
        self._selector.register(self._woken, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # daemons that a rank starts end up here

    def serve_requests(self) -> None:
        self._serve_while(lambda: self._driver in self._selector.get_map())

    def outlive_ranks(self) -> None:
        self._serve_while(lambda: bool(self._lifelines))

    def _serve_while(self, is_needed: Callable[[], bool]) -> None:
        while is_needed() and os.getppid() == self._parent_pid:
            for key, _ in self._selector.select(timeout=1):
                if key.fileobj is self._driver:
                    if not self._handle_request():
                        self._selector.unregister(self._driver)
                elif key.fileobj is self._woken:
                    self._woken.recv(4096)
                else:
                    self._selector.unregister(key.fileobj)
                    _kill_with_children(key.data)
            self._reap()

    def stop_everything(self) -> None:
        for pid in self._lifelines:
            _kill_with_children(pid)
        while children := psutil.Process().children():
            for child in children:
                _kill_with_children(child.pid)
                os.waitpid(child.pid, 0)

    def _handle_request(self) -> bool:
        try:
            marker, descriptors, _, _ = socket.recv_fds(self._driver, 1, _MAX_DESCRIPTORS)
            if not marker:
                return False
            request: Request = messages.receive(self._driver)
        except (EOFError, ConnectionError):
            return False
        sys.path[:] = request.path
        _preload([name for name in request.preload if name not in _tried])
        if (template := request.template) is not None:
            with socket.socket(fileno=descriptors[0]) as driver:
                self._fork(lambda: _become_template(*template, driver))
        elif descriptors:
            self._start_rank(request, socket.socket(fileno=descriptors[0]), descriptors[1:])
        return True

    def _start_rank(self, request: Request, lifeline: socket.socket, inherited: list[int]) -> None:
        def become_rank() -> None:
            lifeline.close()
            _become_rank(request, *inherited)

        pid = self._fork(become_rank)
        for descriptor in inherited:
            os.close(descriptor)
        self._lifelines[pid] = lifeline
        self._selector.register(lifeline, selectors.EVENT_READ, pid)
        _write_number(lifeline, pid)

    def _fork(self, action: Callable[[], None]) -> int:
        server_pid = os.getpid()
        if pid := os.fork():
            return pid
        try:
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for own in (self._driver, self._woken, self._waker, *self._lifelines.values()):
                own.close()
            if os.getppid() == server_pid:
                action()
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # a child must never unwind into the server's loop

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if lifeline := self._lifelines.pop(pid, None):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
                with contextlib.suppress(KeyError):
                    self._selector.unregister(lifeline)
                _write_number(lifeline, os.waitstatus_to_exitcode(status))
                lifeline.close()


def _preload(names: list[str]) -> None:
    if not names:
        return
    _tried.update(names)
    with _shared_with_ranks():
        for name in names:
            # A rank imports the module again, and there the error reaches the user.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
    _remove_empty_compile_cache()


@contextlib.contextmanager
def _shared_with_ranks() -> Iterator[None]:
    """Keep the garbage collector off the block's objects, which the ranks inherit and share."""
    gc.disable()
    yield
    if dynamo := sys.modules.get("harness.rank.dynamo"):  # or else torch could not be imported
        dynamo.skip_our_frames()
    gc.freeze()  # or each rank's first collection would copy the shared pages
    gc.enable()


def _become_rank(request: Request, stdout: int, stderr: int, *descriptors: int) -> None:
    for source, target in ((stdout, 1), (stderr, 2)):
        os.dup2(source, target)
        os.close(source)
    if request.new_interpreter_environment is None:
        importlib.import_module("harness.rank.main").main(*descriptors)
    else:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        command = python_command("harness.rank.main", *descriptors)
        os.execve(command[0], command, request.new_interpreter_environment)


def _become_template(kind: str, count: int, driver: socket.socket) -> None:
    _write_number(driver, os.getpid())
    with _shared_with_ranks():
        preparation.attempt(kind, count)
    template = _Server(driver)
    template.serve_requests()
    template.outlive_ranks()  # the driver keeps only so many templates, but may still use its ranks
    template.stop_everything()


def _write_number(lifeline: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        lifeline.sendall(b"%d\n" % number)


def _kill_with_children(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # a very young rank has no process group yet
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc().prctl(option, ctypes.c_ulong(value))


def _remove_empty_compile_cache() -> None:
    """Remove the folder that importing Dynamo makes. torch makes it again if it ever compiles."""
    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
    if os.path.basename(folder).startswith("torchinductor_"):
        with contextlib.suppress(OSError):
            os.rmdir(folder)
