"""Reading the stacks that faulthandler writes for a dying or stuck rank."""

import itertools
import linecache
import re
from collections.abc import Mapping, Sequence

from harness._util import PACKAGE_ROOT
from harness._util.text import indent, name_ranks, ranks_by_value
from harness.driver.threads import only_transfers
from harness.wire.frames import Frame

_THREAD = re.compile(
    r"^(Current thread|Thread|Stack) (0x\w+)?.*most recent call first", re.MULTILINE
)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def parse(dump: bytes, hidden_thread: int) -> list[list[Frame]]:
    """One stack for each thread, outermost frame first. The thread that matters most leads.

    That is the thread that took the signal or, failing that, the main one, which is written last.
    """
    _, *pieces = _THREAD.split(dump.decode("ascii", "replace"))
    threads = [
        (kind, [_frame(*found) for found in reversed(_FRAME.findall(text))])
        for kind, number, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True)
        if not number or int(number, 16) != hidden_thread
    ]
    threads.reverse()
    threads.sort(key=lambda thread: thread[0] != "Current thread")
    return [frames for _, frames in threads if frames]


def show(frames: Sequence[Frame]) -> str:
    lines = []
    for frame in frames:
        if not frame.hidden:
            lines.append(f"{frame.filename}:{frame.line}: in {frame.function}")
            if source := linecache.getline(frame.filename, frame.line).strip():
                lines.append(f"    {source}")
    return "\n".join(lines)


def describe(threads: Mapping[int, list[list[Frame]]]) -> list[str]:
    """Show the threads of each rank. Ranks that stand at the same place share an entry."""
    shown = {
        rank: "\nand in another thread:\n".join(show(trim(frames)) for frames in _without_ours(own))
        for rank, own in threads.items()
    }
    return [
        f"Stack of {name_ranks(ranks)}:\n{indent(stack or '(no answer)')}"
        for stack, ranks in ranks_by_value(shown).items()
    ]


def _without_ours(threads: list[list[Frame]]) -> list[list[Frame]]:
    return threads[:1] + [frames for frames in threads[1:] if not only_transfers(frames)]


def _frame(filename: str, line: str, function: str) -> Frame:
    return Frame(_unescape(filename), _unescape(function), int(line), int(line))


def _unescape(text: str) -> str:
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda found: chr(int("".join(found.groups("")), 16)), text)


def trim(frames: list[Frame]) -> list[Frame]:
    """Drop the harness's own frames."""

    def is_ours(frame: Frame) -> bool:
        return frame.filename.startswith(PACKAGE_ROOT) or frame.filename == "<string>"

    theirs = itertools.dropwhile(is_ours, frames)
    return [frame for frame in theirs if not frame.filename.startswith(PACKAGE_ROOT)] or frames[-1:]
