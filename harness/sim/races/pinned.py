"""The host's own use of pinned memory, which a ``non_blocking`` copy may still be working on.

Ops on CPU tensors never reach the simulator. So a pinned tensor carries a spare dispatch key, which
its views inherit, and that key's kernel sees each op on it.
"""

import functools
import types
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
from harness._util import callers, regions
from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim.machine import machine
from harness.sim.machine.clocks import Stream, lock
from harness.sim.memory import pinning, storages
from harness.sim.ops import schemas
from harness.sim.races import findings, host_copies, reports
from harness.sim.races.buffers import buffer_of

# It must come after Python's key: DTensor runs its local op with all that come before turned off.
_KEY = "CustomRNGKeyId"
_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))
_KINDS = ("Explicit", "Implicit")
_THE_HOST = Stream("the host", -1, -1)
_READ_WITH_NO_OP = ("tolist", "__reduce_ex__", "__deepcopy__", "share_memory_")


def watch(tensor: Tensor) -> None:
    """Give a pinned tensor the key."""
    if not is_watched(tensor):
        _register()
        buffer_of(pinning.block_of(tensor), _THE_HOST, "pinning")
        for each in (tensor, tensor._base):
            if each is not None:
                pointers.add_dispatch_keys(each, _KEYS)


def is_watched(tensor: Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).raw_repr() & _KEYS.raw_repr())


def access(name: str, tensor: Tensor, is_write: bool, part: regions.View | None = None) -> None:
    """Judge a read or write by the host of a CPU tensor, or of that ``part`` of its storage."""
    if tensor.layout is not torch.strided:
        return
    block = vars(tensor.untyped_storage()).get("block")
    if (host := machine.host) is None or not findings.is_on:
        host_copies.before_use(tensor)
    elif block is not None and (buffer := block.history) is not None:
        with lock:
            if copy := buffer.conflict(part or storages.view_of(tensor), is_write, host.clock):
                verb, site = "writes" if is_write else "reads", callers.user_site()
                findings.add(reports.with_the_host(buffer, copy, name, verb, site))
        findings.raise_due()


@functools.cache
def _register() -> None:
    """Register each op at the first pinning, since a fallback fails under a dispatch mode."""
    for name in (*op_names("aten"), *op_names("c10d")):
        # Of a composite, it is the parts that read. nn.Parameter needs a detach unseen by Python.
        if not has_kernel(name, "CompositeImplicitAutograd") and name != "aten::detach":
            register(name, _KEY, functools.partial(_watch, name), with_keys=True)
    for name in torch._C._dispatch_get_all_op_names():
        _let_through(name)
    machine.observers.add(types.SimpleNamespace(kernel_registered=_let_through))


def _let_through(name: str) -> None:
    """Skip the key for a custom op, whose default kernel would hide its device's there."""
    is_default, is_implicit = (has_kernel(name, f"Composite{each}Autograd") for each in _KINDS)
    if is_default and not (is_implicit or has_kernel(name, _KEY) or name == "aten::detach"):
        register(name, _KEY, torch.library.fallthrough_kernel)


def _watch(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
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
            access(schemas.short_name(name), tensor, is_write)
    with torch._C._ExcludeDispatchKeyGuard(_KEYS), torch._C.DisableTorchFunction():
        if op.namespace == "c10d":  # a second call from the top would be checked as a new one
            return redispatcher(op)(keys - _KEYS, *args, **kwargs)
        return op._op(*args, **kwargs)  # which alone takes a number for a tensor


def _read_whole(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if is_watched(tensor):
        access(original.__name__, tensor, False)
    return original(tensor, *args, **kwargs)


def _split(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Judge the indexes of ``tensor_split``, which C++ reads with no op."""
    for each in (*args[1:2], kwargs.get("tensor_indices_or_sections")):
        if isinstance(each, Tensor) and not torch.compiler.is_compiling() and is_watched(each):
            access("tensor_split", each, False)
    return original(*args, **kwargs)


def _watch_safetensors(module: Any) -> None:
    """Judge what safetensors saves, which it reads through each tensor's address."""
    for name in ("save", "save_file"):

        @wrap(module, name)
        def save(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            for tensor in tensors.values() if isinstance(tensors, dict) else ():
                if isinstance(tensor, Tensor) and tensor.is_cpu:
                    access("safetensors", tensor, False)
            return original(tensors, *args, **kwargs)


def install() -> None:
    library("_").fallback(torch.library.fallthrough_kernel, _KEY)
    for name in _READ_WITH_NO_OP:
        wrap(Tensor, name, traceable=True)(_read_whole)
    for owner in (torch, Tensor):
        wrap(owner, "tensor_split", traceable=True)(_split)
    once_imported("safetensors.torch", _watch_safetensors)
