"""``rm``, ``mv`` and ``cp`` as a command under ``--shapes-only`` finds them on its path.

Each leaves out what would harm a real checkpoint, and hands the rest to the real program.
"""

import os
import sys

from harness import devices
from harness.sim import checkpoints

NAMES = ("rm", "mv", "cp")


def _harmless(name: str, words: list[str]) -> list[str] | None:
    """Return the arguments that may run. None if nothing is left to do."""
    options_end = words.index("--") if "--" in words else len(words)
    places = [at for at, word in enumerate(words) if at > options_end or not word.startswith("-")]
    if name == "rm":
        spared = {at for at in places if checkpoints.spares("deleted", words[at])}
    elif len(places) > 1:
        comes_first = {"-t", "--target-directory"}.intersection(words[:options_end])
        target = words[places.pop(0 if comes_first else -1)]
        spared = {at for at in places if _harms(name, words[at], target, "-T" in words)}
    else:
        return words
    if spared and spared == set(places):
        return None
    return [word for at, word in enumerate(words) if at not in spared]


def _harms(name: str, source: str, target: str, is_exact: bool) -> bool:
    if os.path.isdir(target) and not is_exact:
        target = os.path.join(target, os.path.basename(source.rstrip(os.sep)))
    is_moved = name == "mv" and checkpoints.spares("renamed", source)
    return is_moved or checkpoints.spares("replaced", target)


def main() -> None:
    program, *words = sys.argv[1:]
    checkpoints.install(os.environ.get(devices.DIVERTED, os.devnull))
    if (rest := _harmless(os.path.basename(program), words)) is not None:
        os.execv(program, [program, *rest])


if __name__ == "__main__":
    main()
