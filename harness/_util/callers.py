"""Finding the line of the user's code that led to a call deep inside torch."""

import functools
import os
import re
import sys
import sysconfig
from types import CodeType, FrameType

import torch

from harness._util import PACKAGE_ROOT

Site = tuple[CodeType, int] | None  # an instruction in the user's code
TORCH_ROOT = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Triton's launchers, and the modules that Inductor writes, which it names by their hashes.
_LAUNCHES_KERNELS = re.compile(r"/(triton/(runtime|compiler)/\w+|\w\w/c[a-z2-7]{51})\.py$")
outermost: set[CodeType] = set()  # what calls these is a process's start-up, and never the user's


def is_in_standard_library(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) and "site-packages" not in filename


@functools.cache
def is_machinery(filename: str) -> bool:
    if is_in_standard_library(filename) or _LAUNCHES_KERNELS.search(filename):
        return True
    if filename.endswith("typing_extensions.py"):  # its wrapper around deprecated functions
        return True
    return filename.startswith((TORCH_ROOT, PACKAGE_ROOT, "<frozen", "<eval_with_key", "<aot"))


def user_line(start: FrameType | None = None) -> tuple[str, int] | None:
    """The innermost frame outside torch and the harness. torch's own threads have none."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        if not is_machinery(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        if frame.f_code in outermost:
            break
        frame = frame.f_back
    return None


def user_site(skipped: int = 0) -> Site:
    """Find the user's frame on a hot path, above ``skipped`` callers that are known to be ours.

    It leaves the line's number, which is slow, to ``line_of``.
    """
    frame: FrameType | None = sys._getframe(1 + skipped)
    while frame is not None:
        if not is_machinery((code := frame.f_code).co_filename):
            return code, frame.f_lasti
        frame = frame.f_back
    return None


def line_of(site: Site) -> tuple[str, int] | None:
    if site is None:
        return None
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end and line)
    return code.co_filename, next(lines, code.co_firstlineno)


def describe(line: tuple[str, int] | None) -> str:
    return "a thread of torch's own" if line is None else f"{line[0]}:{line[1]}"


def where() -> str:
    """The user's line that led here, for a message."""
    return describe(user_line())
