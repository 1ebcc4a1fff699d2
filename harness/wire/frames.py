"""Stack frames as plain data, and real tracebacks rebuilt from them.

tblib's rebuilt frames lose the function's first line, its arguments and the columns, all of which
pytest prints. So each frame here comes from running a stub compiled at the original position.
"""

import ast
import contextlib
import inspect
import itertools
import linecache
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType, TracebackType
from typing import Any, NamedTuple, cast

from harness._util import PACKAGE_ROOT
from harness._util.text import shorten

_MAX_FRAMES = 200
_MAX_REPR = 2000


class Frame(NamedTuple):
    filename: str
    function: str
    first_line: int
    line: int
    span: tuple[int, int, int] | None = None  # first column, last line, last column
    module: str = ""
    hidden: bool = False
    arguments: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()


class _Shown(str):
    """A variable that stayed in its rank, and shows the repr that it had there."""

    def __repr__(self) -> str:
        return str(self)


def capture(traceback: TracebackType | None, show_locals: bool) -> list[Frame]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    # The harness frames above the user's code tell the user nothing.
    entries = list(itertools.dropwhile(_is_ours, entries)) or entries[-1:]
    if len(entries) > _MAX_FRAMES:
        del entries[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2]
    return [_describe(entry, show_locals) for entry in entries]


def rebuild(frames: Sequence[Frame]) -> TracebackType | None:
    traceback = None
    for frame in reversed(frames):
        stub = _run_stub(frame)
        traceback = TracebackType(traceback, stub, stub.f_lasti, frame.line)
    return traceback


def locate(filename: str, line: int) -> Frame:
    """Make a frame from a position alone. pytest prints it from the top of its function."""
    frame = Frame(filename, "<module>", line, line)
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))):  # outermost first
            if isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0):
                first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                frame = Frame(filename, node.name, first_line, line)
    return frame


def _is_ours(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith(PACKAGE_ROOT)


def _describe(entry: TracebackType, show_locals: bool) -> Frame:
    frame, code = entry.tb_frame, entry.tb_frame.f_code
    described = Frame(
        code.co_filename,
        code.co_name,
        code.co_firstlineno,
        entry.tb_lineno or code.co_firstlineno,
        _span(code, entry.tb_lasti),
        str(frame.f_globals.get("__name__", "")),
        hidden=_asks_to_hide(frame),
    )
    if not show_locals or not code.co_flags & inspect.CO_OPTIMIZED:
        return described
    variables = {name: value for name, value in frame.f_locals.items() if _is_plain(name)}
    spec = inspect.getargs(code)
    return described._replace(
        arguments=tuple(n for n in (*spec.args, spec.varargs, spec.varkw) if n and n in variables),
        variables=tuple((name, _safely(repr, value)) for name, value in variables.items()),
    )


def _is_plain(name: str) -> bool:
    return name.isidentifier() and not name.startswith("__")


def _asks_to_hide(frame: FrameType) -> bool:
    flag = "__tracebackhide__"
    return (
        frame.f_locals.get(flag, frame.f_globals.get(flag, "__unittest" in frame.f_globals)) is True
    )


def _span(code: CodeType, instruction: int) -> tuple[int, int, int] | None:
    if sys.version_info >= (3, 11) and instruction >= 0:
        _, last_line, start, end = next(
            itertools.islice(code.co_positions(), instruction // 2, None)
        )
        if last_line is not None and start is not None and end is not None:
            return start, last_line, end
    return None


def _safely(show: Callable[[Any], str], value: object) -> str:
    try:
        return shorten(show(value), _MAX_REPR)
    except Exception as error:
        return f"<{type(value).__name__} whose {show.__name__}() raised {type(error).__name__}>"


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return _safely(str, error)


def _run_stub(frame: Frame) -> FrameType:
    """Make a frame with those variables, from a paused generator.

    A function's frame would keep all its callers' variables alive.
    """
    variables = {name: _Shown(text) for name, text in frame.variables}
    assigned = [name for name in variables if name not in frame.arguments]
    body = [f"{name} = __variables[{name!r}]" for name in assigned]
    tree = ast.parse(f"def stub({', '.join(frame.arguments)}): {'; '.join([*body, 'yield'])}")
    start, last_line, end = frame.span or (-1, frame.line, -1)
    position = {
        "lineno": frame.line,
        "col_offset": start,
        "end_lineno": last_line,
        "end_col_offset": end,
    }
    for node in ast.walk(tree):
        vars(node).update(position)
    tree.body[0].lineno = min(frame.first_line, frame.line)

    namespace: dict[str, Any] = {
        "__name__": frame.module,
        "__tracebackhide__": frame.hidden,
        "__variables": variables,
    }
    exec(compile(tree, frame.filename, "exec"), namespace)
    stub = namespace["stub"]
    stub.__code__ = stub.__code__.replace(co_name=frame.function)
    paused = namespace["__paused"] = stub(*(variables[name] for name in frame.arguments))
    next(paused)
    return cast(FrameType, paused.gi_frame)
