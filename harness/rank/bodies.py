"""Calling the user's function, and making sure that its body really ran."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from harness.errors import HarnessError

_GENERATOR = "generator, so its body never ran. Remove the yield, or return a list."
_COROUTINE = "coroutine, so its body never ran. Make it a plain function that calls asyncio.run()."


def run_body(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's function, and fail if it is a generator or a coroutine that never ran."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    is_lazy = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
    was_started = code is None or not code.co_flags & is_lazy

    def notice_start(frame: FrameType, event: str, argument: object) -> None:
        nonlocal was_started
        was_started |= frame.f_code is code and frame.f_lineno != frame.f_code.co_firstlineno
        was_started |= frame.f_code is code and event == "c_call"

    if was_started:
        result = function(*args, **kwargs)
    else:  # a decorator may run it to its end, or may just drop it
        profiler = sys.getprofile()
        sys.setprofile(notice_start)
        try:
            result = function(*args, **kwargs)
        finally:
            sys.setprofile(profiler)
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise HarnessError(f"{name} returned a {_GENERATOR}")
    if inspect.isawaitable(result):
        if inspect.iscoroutine(result):
            result.close()
        raise HarnessError(f"{name} returned a {_COROUTINE}")
    if code is not None and not was_started:
        kind = _COROUTINE if code.co_flags & inspect.CO_COROUTINE else _GENERATOR
        raise HarnessError(f"{name} made and dropped a {kind}")
    return result
