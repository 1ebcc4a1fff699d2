"""Lines of libraries that really race, and that their users cannot mend. See docs/faults.md."""

import os

from harness._util import callers

# Lightning builds DDP on a new stream, with no wait before or after. It ships under two names.
_LINES = {
    "_setup_model": ("lightning/pytorch/strategies/ddp.py", "pytorch_lightning/strategies/ddp.py"),
    "setup_module": ("lightning/fabric/strategies/ddp.py", "lightning_fabric/strategies/ddp.py"),
}


def is_exempt(site: callers.Site) -> bool:
    if site is None:
        return False
    code = site[0]
    return code.co_filename.replace(os.sep, "/").endswith(_LINES.get(code.co_name, ()))
