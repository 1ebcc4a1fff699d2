"""Patching or replacing a module when the program imports it, so that nobody else pays for that."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from harness._util.patching import wrap

_IMPORTING = "_find_and_load_unlocked"  # in importlib, under every import statement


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


class _Extensions(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, modules: dict[str, tuple[str, ModuleType]], hints: dict[str, str]) -> None:
        self._modules, self._hints = modules, hints

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name in self._modules and is_installed(self._modules[name][0]):
            return importlib.machinery.ModuleSpec(name, self)
        # A library that only asks whether the module is there must get None, and no error.
        is_import = name in self._hints and sys._getframe(2).f_code.co_name == _IMPORTING
        if is_import and not is_installed(name):
            raise ModuleNotFoundError(f"No module named {name!r}. {self._hints[name]}", name=name)
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return self._modules[spec.name][1]

    def exec_module(self, module: ModuleType) -> None:
        pass


def is_installed(name: str) -> bool:
    return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None


def replace_extensions(modules: dict[str, tuple[str, ModuleType]], hints: dict[str, str]) -> None:
    """Have each name import as its module, built or not, if the package beside that is installed.

    ``hints`` are added to the error for a module that is missing.
    """
    sys.meta_path.insert(0, _Extensions(modules, hints))
