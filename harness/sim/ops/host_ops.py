"""Seeing the ops on some CPU tensors: pinned ones, and those that lack values.

Ops on CPU tensors never reach the simulator. So such a tensor carries a spare dispatch key, which
its views inherit, and that key's kernel sees each op on it.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat import pointers
from harness._compat.dispatcher import (
    has_kernel,
    library,
    op_named,
    op_names,
    redispatcher,
    register,
)
from harness._util import regions
from harness.sim.machine import machine
from harness.sim.memory import pinning, values
from harness.sim.ops import schemas
from harness.sim.ops.shapes_only import running
from harness.stand_ins import state

# It must come after Python's key: DTensor runs its local op with all that come before turned off.
_KEY = "CustomRNGKeyId"
_PARSED_KEY = torch._C._dispatch_key_parse(_KEY)
_KEYS = torch._C.DispatchKeySet(_PARSED_KEY)
_KINDS = ("Explicit", "Implicit")
_op = functools.cache(schemas.Op)


def watch(tensor: Tensor) -> None:
    """Give a CPU tensor the key."""
    if not is_watched(tensor):
        _register()
        for each in (tensor, tensor._base):
            if each is not None:
                pointers.add_dispatch_keys(each, _KEYS)


def is_watched(tensor: Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).raw_repr() & _KEYS.raw_repr())


def unwatched() -> Any:
    """Return a context in which ops go straight to the CPU's kernels."""
    return torch._C._ExcludeDispatchKeyGuard(_KEYS)


def is_in_a_kernel() -> bool:
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(_PARSED_KEY))


def watch_if_lacking(tensor: Tensor) -> Tensor:
    """Follow a CPU tensor of the program's if its values are missing or are stand-ins."""
    if tensor.is_cpu and tensor.layout is torch.strided and (contents := values.of(tensor)):
        watch(tensor)
        if contents.is_missing:
            values.count_on_host(tensor.untyped_storage())
    return tensor


def run_for_device(
    op: schemas.Op, compute: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a device's op under ``shapes_only``. Some of its tensors may be watched."""
    with unwatched():
        return running.run(op, compute, *args, **kwargs)


def for_host_views(name: str) -> Callable[..., Any]:
    """Return an aten op for the simulator's own use on tensors that may lack values."""
    op = _op(f"aten::{name}")
    return functools.partial(run_for_device, op, op.overload) if state.is_on else op.overload


@functools.cache
def _register() -> None:
    """Register each op when the key is first used, since a fallback fails under a dispatch mode."""
    for name in (*op_names("aten"), *op_names("c10d"), *op_names("simcuda")):
        # Of a composite, it is the parts that read. nn.Parameter needs a detach unseen by Python.
        if not has_kernel(name, "CompositeImplicitAutograd") and name != "aten::detach":
            register(name, _KEY, functools.partial(_kernel, name), with_keys=True)
    for name in torch._C._dispatch_get_all_op_names():
        _let_through(name)
    machine.observers.add(types.SimpleNamespace(kernel_registered=_let_through))


def _let_through(name: str) -> None:
    """Skip the key for a custom op, whose default kernel would hide its device's there."""
    is_default, is_implicit = (has_kernel(name, f"Composite{each}Autograd") for each in _KINDS)
    if is_default and not (is_implicit or has_kernel(name, _KEY) or name == "aten::detach"):
        register(name, _KEY, torch.library.fallthrough_kernel)


def _kernel(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    op, args = op_named(name), schemas.with_tensors_for_numbers(name, args)
    slots = [] if schemas.reads_no_data(name) else schemas.slots_of(name)
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    tensors = [(slot, each) for slot in slots for each in schemas.leaves(given.get(slot.key))]
    devices = [kwargs.get("device"), *(tensor.device for _, tensor in tensors)]
    is_on_host = all(device is None or device.type == "cpu" for device in devices)
    for slot, tensor in tensors:
        if slot.is_template or not is_watched(tensor):
            continue
        if is_on_host or slot.name == "lengths":  # or else the device's kernel judges the access
            is_write = slot.is_written or (op.namespace == "c10d" and slot.key == 0)
            machine.observers.tell("host_used", schemas.short_name(name), tensor, is_write)
    with unwatched(), torch._C.DisableTorchFunction():
        if op.namespace == "c10d":  # a second call from the top would be checked as a new one
            return redispatcher(op)(keys - _KEYS, *args, **kwargs)
        if state.is_on and name in _WITHOUT_SLOTS and (contents := values.of(args[0])):
            return _WITHOUT_SLOTS[name](contents, *args, **kwargs)
        if state.is_on and is_on_host and any(_lacks_values(each) for _, each in tensors):
            return _run_on_host(_op(name), args, kwargs)
        return op._op(*args, **kwargs)  # which alone takes a number for a tensor


def _lacks_values(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and values.of(tensor) is not None


def _run_on_host(op: schemas.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_pinned = kwargs.get("pin_memory")
    result = running.run(op, op.overload._op, *args, **kwargs)
    written = [
        args[s.key] if isinstance(s.key, int) else kwargs[s.key] for s in op.slots if s.is_written
    ]
    schemas.map_tensors(watch_if_lacking, [written, result])
    return pinning.label(result) if is_pinned else result


def _pin(_: object, tensor: Tensor, device: object = None) -> Tensor:
    return pinning.label(_run_on_host(_op("aten::clone"), (tensor,), {}))


def _resize(_: object, tensor: Tensor, size: list[int], **options: Any) -> Tensor:
    shaped = torch.empty(size, dtype=tensor.dtype, device="meta", **options)
    end = regions.span((shaped.shape, shaped.stride(), tensor.storage_offset(), tensor.dtype))[1]
    if end > tensor.untyped_storage().nbytes():
        values.resize(tensor.untyped_storage(), end, tensor.dtype)
    return watch_if_lacking(torch.ops.aten.resize_.default(tensor, size, **options))


_WITHOUT_SLOTS: dict[str, Callable[..., Tensor]] = {
    "aten::_pin_memory": _pin,
    "aten::resize_": _resize,
}


def install() -> None:
    library("_").fallback(torch.library.fallthrough_kernel, _KEY)
