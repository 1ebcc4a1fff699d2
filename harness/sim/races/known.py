"""Lines of torch and of libraries that really race, which users cannot mend. See docs/faults.md."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from harness._util import callers

# Lightning builds DDP on a new stream, with no wait before or after. It ships under two names.
_LINES = {
    "_setup_model": ("lightning/pytorch/strategies/ddp.py", "pytorch_lightning/strategies/ddp.py"),
    "setup_module": ("lightning/fabric/strategies/ddp.py", "lightning_fabric/strategies/ddp.py"),
}
_POWER_SGD = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook"


def lacking_record_stream(callback: Callable[..., Any]) -> Any:
    """PowerSGD's last callback reads its copy of the gradients, which is then freed."""
    if getattr(callback, "__module__", None) == _POWER_SGD and callback.__name__ == "decompress":
        return inspect.getclosurevars(callback).nonlocals.get("input_tensor_cp")
    return None


def is_exempt(site: callers.Site) -> bool:
    if site is None:
        return False
    code = site[0]
    return code.co_filename.replace(os.sep, "/").endswith(_LINES.get(code.co_name, ()))
