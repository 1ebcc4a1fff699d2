"""Keeping ``torch.compile`` out of the harness's code in a rank.

While a compiled function runs, Dynamo takes every Python frame that starts as one more to compile.
That includes our kernels, which torch's dispatcher calls from the parts that run eagerly.
"""

import inspect
import itertools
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
_newest_seen = ""  # the last name in sys.modules at the previous call


def skip_our_frames() -> None:
    """Have our loaded functions, and all that they call, run as written."""
    global _newest_seen
    # The fork server has done most. Even to read their names would copy those pages into the rank.
    names = list(itertools.takewhile(_newest_seen.__ne__, reversed(sys.modules)))
    for name in names:
        if name.startswith(_CALLED_BY_TORCH):
            for code in _code_in(sys.modules[name], name):
                never_compile(code)
    _newest_seen = next(iter(names), _newest_seen)


def _code_in(owner: object, module_name: str) -> Iterator[CodeType]:
    """Yield the code of the functions that a module or a class defines, at any depth."""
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
