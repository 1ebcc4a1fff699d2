"""pdb in a rank, with the driver's terminal for its input and output."""

import functools
import inspect
import io
import pdb
import sys
from types import FrameType, TracebackType
from typing import Any

import torch.distributed as dist

from harness._compat.groups import set_breakpoint_debugger
from harness._util import PACKAGE_ROOT
from harness._util.callers import is_machinery
from harness.collectives.in_rank.timeouts import NEVER
from harness.protocol import Prompt
from harness.rank.runtime import Runtime
from harness.wire.link import Link


class _Terminal(io.StringIO):
    """The debugger's input and output. What is written goes with the next request for a line."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return f"{self._link.ask(Prompt(text))}\n"


class _Debugger(pdb.Pdb):
    """pdb in a rank. The timeout stands still while it runs a command."""

    def __init__(self, runtime: Runtime, header: str | None = None) -> None:
        terminal = _Terminal(runtime.link)
        super().__init__(stdin=terminal, stdout=terminal, nosigint=True)
        self._link = runtime.link
        self.use_rawinput = False
        self.prompt = f"(Pdb rank {runtime.tracker.rank}) "
        if header is not None:
            self.message(header)

    def onecmd(self, line: str) -> bool:
        with self._link.untimed():
            return super().onecmd(line)

    def do_interact(self, arg: str) -> None:
        self.error("interact needs a terminal, which a rank lacks. Type statements here instead.")

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[Any, int]:
        stack, _ = super().get_stack(f, t)
        theirs = [each for each in stack if not each[0].f_code.co_filename.startswith(PACKAGE_ROOT)]
        stack = [each for each in theirs if each[0].f_code.co_filename != "<string>"] or stack
        if f is not None:
            return stack, len(stack) - 1
        files = (frame.f_code.co_filename for frame, _ in stack)
        return stack, max((i for i, file in enumerate(files) if not is_machinery(file)), default=0)


def install(runtime: Runtime) -> None:
    """Route pdb to the driver's terminal.

    ``breakpoint()`` calls ``pdb.set_trace``, so ``PYTHONBREAKPOINT=0`` still turns it off.
    """

    def set_trace(*, header: str | None = None, **_: object) -> None:
        _Debugger(runtime, header).set_trace(sys._getframe(1))

    pdb.set_trace = set_trace
    set_breakpoint_debugger(functools.partial(_Debugger, runtime))
    # It gives every group a timeout of an hour, unless told otherwise.
    defaults = {n: p.default for n, p in inspect.signature(dist.breakpoint).parameters.items()}
    dist.breakpoint.__defaults__ = tuple((defaults | {"timeout_s": NEVER.total_seconds()}).values())
    if pytest := sys.modules.get("pytest"):
        vars(pytest)["set_trace"] = set_trace


def post_mortem(runtime: Runtime, rank: int) -> bool:
    """Open the failure of the task before this one. False if this rank had none."""
    if runtime.tracker.rank != rank or runtime.last_error is None:
        return False
    debugger = _Debugger(runtime)
    debugger.reset()
    with runtime.interceptor.refusing("in a post-mortem, after the other ranks have stopped."):
        debugger.interaction(None, runtime.last_error.__traceback__)
    return True
