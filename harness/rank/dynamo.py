"""Keeping ``torch.compile`` out of the harness's code in a rank.

While a compiled function runs, Dynamo takes every Python frame that starts as one more to compile.
That includes our kernels, which torch's dispatcher calls from the parts that run eagerly.
"""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

from harness._compat.dynamo import never_compile
from harness._util import PACKAGE_ROOT

# What torch may call. The references and the conformance table are there to be compiled.
_CALLED_BY_TORCH = (
    "harness._compat",
    "harness._util",
    "harness.collectives",
    "harness.rank",
    "harness.sim",
    "harness.wire.link",
)
_done: set[str] = set()
_modules_at_last_call = 0


def skip_our_frames() -> None:
    """Have our loaded functions, and all that they call, run as written."""
    global _modules_at_last_call
    # The fork server has mostly done it. Even to read a name would copy its page into the rank.
    if len(sys.modules) == _modules_at_last_call:
        return
    _modules_at_last_call = len(sys.modules)
    for name, module in list(sys.modules.items()):
        if name.startswith(_CALLED_BY_TORCH) and name not in _done:
            _done.add(name)
            for code in _code_in(module, name):
                never_compile(code)


def _code_in(owner: object, module_name: str) -> Iterator[CodeType]:
    """That of the functions which a module or a class defines, at any depth."""
    for value in list(vars(owner).values()):
        if isinstance(value, type):
            if value.__module__ == module_name:
                yield from _code_in(value, module_name)
        elif callable(value) or isinstance(value, property | classmethod):
            function = inspect.unwrap(value.fget if isinstance(value, property) else value)  # type: ignore[arg-type]
            if isinstance(function, FunctionType):
                yield from _with_nested(function.__code__)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    if code.co_filename.startswith(PACKAGE_ROOT):
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _with_nested(constant)
