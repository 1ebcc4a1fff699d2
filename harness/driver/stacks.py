"""Reading the stacks that faulthandler writes for a dying or stuck rank."""

import itertools
import linecache
import re
from collections.abc import Sequence

from harness.wire.frames import PACKAGE_ROOT, Frame

_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*most recent call first", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def parse(dump: bytes) -> list[list[Frame]]:
    """One stack for each thread, outermost frame first. The thread that matters most leads.

    That is the thread that took the signal or, failing that, the main one, which is written last.
    """
    _, *pieces = _THREAD.split(dump.decode("ascii", "replace"))
    threads = [
        (kind, [_frame(*found) for found in reversed(_FRAME.findall(text))])
        for kind, text in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    threads.reverse()
    threads.sort(key=lambda thread: thread[0] != "Current thread")
    return [frames for _, frames in threads if frames and frames[0].function != "hang_up_on_signal"]


def show(frames: Sequence[Frame]) -> str:
    lines = []
    for frame in frames:
        if not frame.hidden:
            lines.append(f"{frame.filename}:{frame.line}: in {frame.function}")
            if source := linecache.getline(frame.filename, frame.line).strip():
                lines.append(f"    {source}")
    return "\n".join(lines)


def _frame(filename: str, line: str, function: str) -> Frame:
    return Frame(_unescape(filename), _unescape(function), int(line), int(line))


def _unescape(text: str) -> str:
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda found: chr(int("".join(found.groups("")), 16)), text)


def trim(frames: list[Frame]) -> list[Frame]:
    """Without the harness's own frames."""

    def is_ours(frame: Frame) -> bool:
        return frame.filename.startswith(PACKAGE_ROOT) or frame.filename == "<string>"

    theirs = itertools.dropwhile(is_ours, frames)
    return [frame for frame in theirs if not frame.filename.startswith(PACKAGE_ROOT)] or frames[-1:]
