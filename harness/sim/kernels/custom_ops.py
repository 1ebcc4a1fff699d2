"""Running what Python code registers for CUDA's dispatch keys, which are not the simulator's.

Such a kernel gets the device's tensors, so it works if it only calls torch's ops.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.library import Library

from harness._compat.dispatcher import has_kernel, library, op_named
from harness._util.patching import wrap
from harness.sim.machine import limits, machine
from harness.sim.ops import registration

_AUTOCAST = torch._C._dispatch_key_parse("AutocastPrivateUse1")
_OUR_KEYS = {
    "CUDA": "PrivateUse1",
    "AutogradCUDA": "AutogradPrivateUse1",
    "AutocastCUDA": "AutocastPrivateUse1",
}
_FOR_THE_CPU = ("CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


def _runs_on_cpu(name: str) -> bool:
    return any(has_kernel(name, key) for key in _FOR_THE_CPU)


def _run(name: str, kernel: Callable[..., Any], keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run CUDA's kernel, or the CPU's if that reaches code which needs a GPU."""
    try:
        return kernel(keys, *args, **kwargs)
    except NotImplementedError as error:
        if "cannot run on simcuda" not in str(error):  # a GPU would raise it too
            raise
        # A second attempt is not safe if the first may have changed an argument.
        if not _runs_on_cpu(name) or op_named(name)._schema.is_mutable:
            raise
        limits.warn_unchecked(
            f"the CUDA kernel of {name}", "It needs a GPU, so the CPU's ran instead"
        )
    return registration.kernel_for(name)(*args, **kwargs)


def _autocast(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a CUDA autocast kernel, which calls its op again with only CUDA's autocast off."""
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        return kernel(*args, **kwargs)


def _adopt(owner: Any, name: str, key: str, kernel: Callable[..., Any] | None) -> None:
    """Give the device a CUDA kernel, which takes the dispatch keys first. None falls through."""
    if kernel is None:
        kernel = torch.library.fallthrough_kernel
    elif key == "CUDA":
        kernel = functools.partial(_run, name, kernel)
    elif key == "AutocastCUDA":
        kernel = functools.partial(_autocast, kernel)
    owner.m.impl(name, _OUR_KEYS[key], kernel, True)


def _is_torchs_own(frame: FrameType) -> bool:
    """Tell whether torch itself overrides this aten op, which changes only the speed."""
    modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
    return any(name.startswith("torch._native") for name in modules)


def _impl(
    original: Callable[..., None],
    owner: Any,
    /,
    op_name: Any,
    fn: Callable[..., Any],
    dispatch_key: str = "",
    **options: bool,
) -> None:
    key = dispatch_key or owner.dispatch_key
    name = op_name if isinstance(op_name, str) else op_name.name()
    name = name if "::" in name else f"{owner.ns}::{name}"
    if key == "PrivateUse1":  # what torch makes of device_types="cuda"
        key = "CUDA"
    original(owner, op_name, fn, dispatch_key, **options)
    machine.observers.tell("kernel_registered", name)
    if key not in _OUR_KEYS or (name.startswith("aten::") and _is_torchs_own(sys._getframe())):
        return
    if fn is torch.library.fallthrough_kernel:
        _adopt(owner, name, key, None)
    elif options.get("with_keyset"):
        _adopt(owner, name, key, fn)
    else:
        _adopt(owner, name, key, lambda _, /, *args, **kwargs: fn(*args, **kwargs))


def _adopt_earlier_kernels() -> None:
    """Adopt the kernels of modules that were imported before the simulator was installed."""
    for entry in list(torch.library._impls):
        namespace, overload, key = entry.split("/")
        name = f"{namespace}::{overload}"
        if namespace == "aten" or key not in _OUR_KEYS or has_kernel(name, _OUR_KEYS[key]):
            continue
        if f"\n{key}: fallthrough" in torch._C._dispatch_dump(name):
            _adopt(library(namespace), name, key, None)
        elif torch._C._dispatch_has_kernel(name):  # or its schema is still to come
            kernel = torch._C._dispatch_get_computed_kernel_for_dispatch_key(name, key)
            _adopt(library(namespace), name, key, kernel.call_boxed)


def _let_autocast_through_higher_order_ops() -> None:
    """Let autocast through ``cond`` and its like, which have a dispatcher of their own."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_AUTOCAST)
    for op in torch._ops._higher_order_ops.values():
        if (kernel := op.py_kernels.get(torch._C.DispatchKey.AutocastCUDA)) is None:
            op.fallthrough(_AUTOCAST)
        elif _AUTOCAST not in op.py_kernels:  # torch 2.16 has its own for flex_attention
            op.py_impl(_AUTOCAST)(functools.partial(_autocast, kernel))


def install() -> None:
    _adopt_earlier_kernels()
    wrap(Library, "impl")(_impl)
    _let_autocast_through_higher_order_ops()
