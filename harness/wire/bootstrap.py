"""How the driver starts the fork server, and what it then asks of it."""

import json
import os
import sys
from typing import NamedTuple

# The package is looked up in its own folder, since the user's path may hold another harness.py.
_BOOTSTRAP = (
    "import importlib.machinery as m, importlib.util as u, json, sys;"
    "home, sys.path[:], module, args = json.loads(sys.argv.pop());"
    "spec = m.PathFinder.find_spec('harness', [home]);"
    "sys.modules['harness'] = package = u.module_from_spec(spec);"
    "spec.loader.exec_module(package);"
    "__import__(module, fromlist=['main']).main(*args)"
)


class Request(NamedTuple):
    """Import modules and, if descriptors came with the request, start a rank or a template."""

    path: list[str]
    preload: tuple[str, ...]
    new_interpreter_environment: dict[str, str] | None = None  # None forks
    template: tuple[str, int] | None = None  # a kind of device, and how many of them


def python_command(module: str, *args: int) -> list[str]:
    """The command that calls ``module.main(*args)`` with this process's ``sys.path``."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    path = [str(entry) for entry in sys.path]
    return [sys.executable, "-u", "-c", _BOOTSTRAP, json.dumps([home, path, module, args])]
