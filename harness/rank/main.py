"""A rank's life: take a task from the driver, run it, report, wait for the next."""

import _thread
import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import traceback
import weakref
from types import FrameType
from typing import NoReturn

from harness import devices, protocol
from harness._util import PACKAGE_ROOT, callers
from harness.errors import Interrupted, PeerLeft, RankCrash
from harness.rank import late_imports, tasks, tracing  # noqa: F401  (tasks registers them)
from harness.rank.runtime import Runtime
from harness.wire import failures
from harness.wire.link import Link

_exit = os._exit
_ALL_SIGNALS = signal.valid_signals()  # slow to list, so the fork server does


def main(channel: int, stacks: int, *shared: int) -> NoReturn:
    for descriptor in (channel, stacks, *shared):
        os.set_inheritable(descriptor, False)
    _forget_exit_handlers()
    link = Link(channel)
    _handle_signals(link, stacks)
    late_imports.install(link)
    runtime = Runtime(link, shared)
    _start_hang_up_thread(runtime)
    callers.outermost.add(_run_task.__code__)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = link.receive()
            if isinstance(message, protocol.HangUp):
                runtime.hang_up()
            else:
                _run_task(runtime, message)
            del message  # or an idle rank would hold on to its last arguments
    atexit._run_exitfuncs()
    _exit(0)


def _run_task(runtime: Runtime, order: protocol.RunTask) -> None:
    link = runtime.link
    result, failure, error = None, None, None
    if not isinstance(order.task, protocol.PostMortem):
        runtime.last_error = None
    try:
        try:
            link.in_task = True
            if order.update is not None:
                runtime.follow_driver(order.update)
            result = runtime.perform(order.task)
        finally:
            link.in_task = False
    except BaseException as raised:
        error = raised
    if not link.in_rank_process():  # the user's code forked, and the child came back here
        _exit_as_child(error)
    if (error := runtime.kind.conclude(error)) is not None:
        result = None
    try:
        runtime.give_warnings(error)
    except Warning as raised:
        result, error = None, raised
    if error is not None:
        if isinstance(error, SystemExit | KeyboardInterrupt):
            error = _as_crash(error)
        if not isinstance(error, PeerLeft | Interrupted):
            tracing.mark(error)
        failure = failures.capture(error)
        if order.show_locals and not isinstance(error, PeerLeft):
            link.send(protocol.Failing(failure))
            with tracing.paused():
                failure = failures.capture(error, show_locals=True)
        runtime.last_error = error if order.keeps_error else None
    for action in runtime.after_each_task:
        action()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    link.send(protocol.Done(result, failure, runtime.health()))


def _as_crash(error: BaseException) -> RankCrash:
    """Turn an exit or an interrupt into a crash.

    Raised as they are, these would end the driver, perhaps with status 0.
    """
    if isinstance(error, SystemExit):
        crash = RankCrash(f"the rank called sys.exit({error.code!r}) before its work was done")
    else:
        crash = Interrupted("the rank was interrupted before its work was done")
    # An interrupt may land while the harness handles an error of its own, as between two polls.
    context = error.__context__
    while context is not None and _stayed_in_harness(context):
        context = context.__context__
    crash.__context__ = context
    return crash.with_traceback(error.__traceback__)


def _stayed_in_harness(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return all(frame.f_code.co_filename.startswith(PACKAGE_ROOT) for frame, _ in frames)


def _exit_as_child(error: BaseException | None) -> NoReturn:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        _exit(error.code or 0)
    if error is not None:
        traceback.print_exception(error)
    _exit(int(error is not None))


def _forget_exit_handlers() -> None:
    """Drop the fork server's exit handlers, which would delete what its other ranks still use."""
    atexit._clear()
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def _start_hang_up_thread(runtime: Runtime) -> None:
    """Start a thread that hangs up on a signal.

    A signal handler could not run while the main thread is blocked inside gloo.
    """

    def hang_up_on_signal() -> None:
        while signal.sigwait([protocol.HANG_UP_SIGNAL]):
            runtime.hang_up()

    signal.signal(protocol.HANG_UP_SIGNAL, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [protocol.HANG_UP_SIGNAL])
    # It starts with all signals blocked, so that they go to the main thread, and without the
    # threading module, so that the user's code does not see it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
    runtime.hang_up_thread = _thread.start_new_thread(hang_up_on_signal, ())
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _handle_signals(link: Link, stacks: int) -> None:
    faulthandler.enable(stacks)
    faulthandler.register(protocol.STACK_SIGNAL, stacks)
    faulthandler.register(signal.SIGTERM, stacks, chain=True)

    def interrupt(number: int, frame: FrameType | None) -> None:
        is_safe = frame is None or devices.current().may_interrupt(frame)
        if link.in_task and is_safe and not link.mid_message:
            raise KeyboardInterrupt

    def exit_with_stack(status: int) -> NoReturn:
        if link.in_rank_process():
            faulthandler.dump_traceback(stacks)
        _exit(status)

    signal.signal(signal.SIGINT, interrupt)
    os._exit = exit_with_stack
