"""Patching a module when the program imports it, so that nobody else pays for the import."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from harness._util.patching import wrap


class _ImportHook(importlib.abc.MetaPathFinder):
    """Finds one module as the other finders would, and patches it once it has run."""

    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch
        self._is_searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True  # the search comes through here again, on its way to the others
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:

            @wrap(spec.loader, "exec_module")
            def load_and_patch(load: Callable[[ModuleType], None], module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self._patch(module)

        return spec


def once_imported(name: str, patch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, patch))
