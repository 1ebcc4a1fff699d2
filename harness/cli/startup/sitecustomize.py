"""Python runs this at start-up, since harness-sim puts its folder on the path.

It waits for ``import torch``, and then hands over to the user's own sitecustomize. Any interpreter
may come here, so it uses only old syntax and modules that Python has already loaded.
"""

import os
import sys

_VARIABLE = "HARNESS_SIM"
_OWN_FOLDER = os.path.join("harness", "cli", "startup")


class _AfterTorch:
    """A finder that finds nothing itself. It only follows the loading of torch, pynvml and us.

    The simulator cannot be imported while one of our modules is half loaded, so if that is who
    imports torch, the installation waits for that module's end.
    """

    def __init__(self, settings: str) -> None:
        self._settings = settings
        self._loading = 0
        self._has_torch = False
        self._is_done = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        is_torch = name == "torch" and not self._has_torch
        is_followed = not self._is_done and (is_torch or name.startswith("harness."))
        if not (is_followed or name == "pynvml"):
            return None
        if is_torch:
            _map_this_file()
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:  # type: ignore[arg-type]
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None  # type: ignore[arg-type]
            if spec is not None:
                if spec.origin is not None and hasattr(spec.loader, "exec_module"):
                    spec.loader = _Following(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def load(self, loader: object, module: object) -> None:
        self._loading += 1
        try:
            loader.exec_module(module)  # type: ignore[attr-defined]
        finally:
            self._loading -= 1
        if module is sys.modules.get("pynvml") and self._settings:
            _simulate_nvml(module, self._settings)
        self._has_torch |= module is sys.modules.get("torch")
        if self._has_torch and not (self._loading or self._is_done):
            self._is_done = True
            _install(self._settings)


class _Following:
    """Stands in for a loader until the module runs, and then gives it its place back."""

    def __init__(self, loader: object, finder: _AfterTorch) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: object) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[attr-defined]
        self._finder.load(self._loader, module)


def _map_this_file() -> None:
    """Map this file into memory, by which harness-sim tells from outside that a process ran it."""
    import ctypes
    import mmap

    with open(__file__, "rb") as file:
        mark = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(mark))  # so that it stays while Python shuts down


def _simulate_nvml(pynvml: object, settings: str) -> None:
    try:
        from harness.cli.monitors import nvml
    except ImportError:  # another environment, to which the machine has no driver
        return
    nvml.install(pynvml, settings)


def _install(settings: str) -> None:
    """Install the simulator.

    A failure ends the process. As an exception it could be taken for a missing torch.
    """
    if not settings:  # a rank of our own driver, on a kind of device that is not cuda
        return
    try:
        from harness.cli.in_process import setup
    except ImportError as error:
        other = getattr(sys.modules.get("harness"), "__file__", None)
        problem = "cannot import sharding-harness (" + str(error) + ")."
        fix = "Install it there: " + sys.executable + " -m pip install sharding-harness"
        if other and error.name == "harness.cli":
            fix = "Its module 'harness' is " + other + ". Upgrade that if it is ours, or rename it."
        sys.exit(" ".join(["harness-sim: error:", sys.executable, problem, fix]))
    setup.install(settings)


def _guard_checkpoints(folder: str) -> None:
    """Guard real checkpoints from the start, since a launcher may rotate them without torch."""
    try:
        from harness.sim import checkpoints
    except ImportError:  # another environment, which ends if it imports torch
        return
    checkpoints.install(folder)


def _become_node(number: int) -> None:
    try:
        from harness._util import host_names
    except ImportError:  # another environment, which ends if it imports torch
        return
    host_names.become(number)


def _run_the_users_own() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


sys.path[:] = [entry for entry in sys.path if not entry.endswith(_OWN_FOLDER)]
sys.path.extend(filter(None, os.environ.get("HARNESS_OFFERED", "").split(os.pathsep)))
if "HARNESS_DIVERTED" in os.environ:
    _guard_checkpoints(os.environ["HARNESS_DIVERTED"])
if "HARNESS_NODE" in os.environ:
    _become_node(int(os.environ["HARNESS_NODE"]))
if _VARIABLE in os.environ:
    sys.meta_path.insert(0, _AfterTorch(os.environ[_VARIABLE]))  # type: ignore[arg-type]
_run_the_users_own()
