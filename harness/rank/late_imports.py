"""Slow imports in a rank that was forked without ``preload``, and turns out to need some of it."""

import importlib.machinery
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from harness.wire import messages
from harness.wire.link import Link

_SLOW = ("sympy", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor")


def install(link: Link) -> None:
    """Treat those imports as start-up: off the timeout's clock, and out of the test's warnings."""
    if not all(name in sys.modules for name in _SLOW):
        # Behind the finders that patch a module once it is imported, as the simulator's do.
        position = sys.meta_path.index(importlib.machinery.PathFinder)
        sys.meta_path.insert(position, _Finder(link))


class _Finder:
    def __init__(self, link: Link) -> None:
        self._link = link

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _SLOW or not self._link.in_task:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path, self._link)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, link: Link) -> None:
        super().__init__(name, path)
        self._link = link

    def exec_module(self, module: ModuleType) -> None:
        self._link.tell(messages.ImportedLate())
        with self._link.untimed(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            super().exec_module(module)
