"""The ``kernels`` package, by which transformers downloads compiled kernels from the hub.

Nothing is downloaded. FlashAttention 2 gets its equivalent. Any other kernel is reported as having
no build for this machine, upon which transformers runs its own code.
"""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from harness._util.imports import is_installed, once_imported
from harness._util.patching import wrap
from harness.sim.machine import limits

_FLASH_ATTENTION = ("kernels-community/flash-attn", "kernels-community/flash-attn2")


def _is_local(repo_id: str) -> bool:
    return f":{repo_id}=" in f":{os.environ.get('LOCAL_KERNELS', '')}"


def _get(original: Callable[..., Any], repo_id: str, *args: Any, **kwargs: Any) -> Any:
    if _is_local(repo_id):
        return original(repo_id, *args, **kwargs)
    if repo_id in _FLASH_ATTENTION:
        # Both register the same ops, so ours may load only where the package is absent.
        under = "" if is_installed("flash_attn") else f"{__package__}.offered.flash_attn."
        return importlib.import_module(f"{under}flash_attn")
    limits.warn_unchecked(
        "kernels from the Hugging Face hub",
        "The library's own code runs where it has some, and may need more memory",
    )
    advice = "Choose the library's own code, such as attn_implementation='sdpa'"
    what = f"The hub kernel {repo_id!r} of the kernels package"
    raise FileNotFoundError(str(limits.refusal(what, "equivalent of it", advice)))


def _has(original: Callable[..., bool], repo_id: str, *args: Any, **kwargs: Any) -> bool:
    return original(repo_id, *args, **kwargs) if _is_local(repo_id) else repo_id in _FLASH_ATTENTION


def _replace_loaders(kernels: Any) -> None:
    if not hasattr(kernels, "kernelize"):  # a module of the user's own
        return
    for name, module in tuple(sys.modules.items()):
        if name.partition(".")[0] == "kernels":
            for function, wrapper in (("get_kernel", _get), ("has_kernel", _has)):
                if function in vars(module):
                    wrap(module, function)(wrapper)


def install() -> None:
    once_imported("kernels", _replace_loaders)
