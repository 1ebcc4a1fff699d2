"""The CUDA-only packages that simcuda can offer in place of missing ones. It uses no torch.

Each has a folder, which goes last on ``sys.path``, so that an installed package comes first.
"""

import os
from collections.abc import Iterable

from harness._util import PACKAGE_ROOT
from harness._util.text import words

NAMES = ("apex", "flash_attn")


def parse(text: str) -> tuple[str, ...]:
    names = tuple(word.lower().replace("-", "_") for word in words(text))
    if not names or not {*names} <= {*NAMES}:
        raise ValueError(f"expected {' or '.join(NAMES)}, or both with a comma, not {text!r}.")
    return names


def folders(names: Iterable[str]) -> list[str]:
    root = os.path.join(PACKAGE_ROOT, "sim", "kernels", "packages", "offered")
    return [os.path.join(root, name) for name in names]
