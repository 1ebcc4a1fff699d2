"""Under the name sim, stopping a library that would quietly train in one process.

accelerate, and so the transformers ``Trainer``, goes distributed only on the types of device that
it knows. On any other, each rank trains alone and the test passes having shown nothing.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from types import ModuleType
from typing import Any

from harness._util.patching import wrap
from harness.errors import HarnessError

_MODULE = "accelerate.state"


def _guard(module: ModuleType) -> None:
    @wrap(module.PartialState, "__init__")
    def initialise(original: Any, state: Any, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(state, *args, **kwargs)
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        is_launched = int(os.environ.get("LOCAL_RANK", "-1")) != -1
        if is_launched and ranks > 1 and state.num_processes == 1:
            state._reset_state()  # it is shared, and would outlive the test
            raise HarnessError(
                f"accelerate does not know the device 'sim', so each of the {ranks} ranks would "
                "train alone, and the test would show nothing about sharding. Use "
                "device='simcuda', which accelerate takes for CUDA."
            )


class _GuardOnImport(importlib.abc.MetaPathFinder):
    """Importing accelerate takes seconds, so it is guarded only once a test has asked for it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:

            @wrap(spec.loader, "exec_module")
            def execute(original: Any, module: ModuleType) -> None:
                original(module)
                _guard(module)

        return spec


def install() -> None:
    if _MODULE in sys.modules:
        _guard(sys.modules[_MODULE])
    sys.meta_path.insert(0, _GuardOnImport())
