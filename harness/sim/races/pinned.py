"""The host's own use of pinned memory, which a ``non_blocking`` copy may still be working on.

Ops on CPU tensors never reach the simulator. So a pinned tensor carries a spare dispatch key, which
its views inherit, and that key's kernel sees each op on it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import (
    has_kernel,
    library,
    native,
    op_named,
    op_names,
    redispatcher,
    register,
)
from harness._util import callers
from harness._util.patching import wrap
from harness.sim import machine, memory, schemas
from harness.sim.operations import leaves
from harness.sim.races import reports, tracking
from harness.sim.races.buffers import Buffer
from harness.sim.races.clocks import NOTHING, Op, Timeline, lock

# It must come after Python's key: DTensor runs its local op with all that come before turned off.
_KEY = "CustomRNGKeyId"
_KEYS = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))
_KINDS = ("Explicit", "Implicit")
_THE_HOST = Timeline("the host", -1, -1)
_READ_WITH_NO_OP = ("tolist", "numpy", "__reduce_ex__", "__deepcopy__", "share_memory_")
_alias = native("aten::alias")


class Pinned:
    """What the model knows of one pinned storage."""

    def __init__(self) -> None:
        self.buffer = Buffer(Op(_THE_HOST, 0, "pinning", callers.user_site(), NOTHING), True)
        self.has_array = False  # whether NumPy can write to it


def owner_of(tensor: Tensor) -> Pinned:
    storage = vars(tensor.untyped_storage())
    owner: Pinned = storage.get("accesses") or storage.setdefault("accesses", Pinned())
    return owner


def watched(tensor: Tensor) -> Tensor:
    """The same new tensor, but with the key."""
    if not tracking.is_on:
        return tensor
    _register()
    owner_of(tensor)
    marked: Tensor = _alias(_template(tensor.dtype, torch.is_inference_mode_enabled()))
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    memory.set_storage(marked, tensor.untyped_storage(), *place)
    return marked


def is_watched(tensor: Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).raw_repr() & _KEYS.raw_repr())


def access(name: str, tensor: Tensor, is_write: bool) -> None:
    """The host reads or writes a CPU tensor, now."""
    __tracebackhide__ = True
    if (host := tracking.current_host()) is None or tensor.layout is not torch.strided:
        return
    if (owner := vars(tensor.untyped_storage()).get("accesses")) is not None:
        with lock:
            copy = owner.buffer.conflict(memory.view_of(tensor), is_write, host.clock)
            if copy is not None:
                verb, site = "writes" if is_write else "reads", callers.user_site()
                tracking.report(reports.with_the_host(owner.buffer, copy, name, verb, site))
        tracking.raise_due()


@functools.cache
def _template(dtype: torch.dtype, inference: bool) -> Tensor:
    with torch.inference_mode(inference):
        shell = Tensor._make_wrapper_subclass(
            memory.Shell, (0,), dtype=dtype, device=machine.CPU, _extra_dispatch_keys=_KEYS
        )
        template: Tensor = _alias(shell)
    return template


@functools.cache
def _register() -> None:
    """Only a process that pins memory pays for this. A fallback fails under a dispatch mode."""
    for name in (*op_names("aten"), *op_names("c10d")):
        # Of a composite, it is the parts that read. nn.Parameter needs a detach unseen by Python.
        if not has_kernel(name, "CompositeImplicitAutograd") and name != "aten::detach":
            register(name, _KEY, functools.partial(_watch, name), with_keys=True)
    for name in torch._C._dispatch_get_all_op_names():
        _let_through(name)

    @wrap(torch.library.Library, "impl")
    def implement(original: Any, owner: Any, /, op_name: Any, *args: Any, **kwargs: Any) -> None:
        original(owner, op_name, *args, **kwargs)
        name = op_name if isinstance(op_name, str) else op_name.name()
        _let_through(name if "::" in name else f"{owner.ns}::{name}")


def _let_through(name: str) -> None:
    """The key counts as a backend's, so a custom op's default kernel would hide its device's."""
    is_default, is_implicit = (has_kernel(name, f"Composite{each}Autograd") for each in _KINDS)
    if is_default and not (is_implicit or has_kernel(name, _KEY) or name == "aten::detach"):
        register(name, _KEY, torch.library.fallthrough_kernel)


def _watch(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    op, args = op_named(name), schemas.with_tensors_for_numbers(name, args)
    slots = [] if schemas.reads_no_data(name) else schemas.slots_of(name)
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    tensors = [(slot, each) for slot in slots for each in leaves(given.get(slot.key))]
    devices = [kwargs.get("device"), *(tensor.device for _, tensor in tensors)]
    if all(device is None or device.type == "cpu" for device in devices):  # or the device decides
        for slot, tensor in tensors:
            if not slot.is_template and is_watched(tensor):
                is_write = slot.is_written or (op.namespace == "c10d" and slot.key == 0)
                access(schemas.short_name(name), tensor, is_write)
    with torch._C._ExcludeDispatchKeyGuard(_KEYS), torch._C.DisableTorchFunction():
        if op.namespace == "c10d":  # a second call from the top would be checked as a new one
            return redispatcher(op)(keys - _KEYS, *args, **kwargs)
        return op._op(*args, **kwargs)  # which alone takes a number for a tensor


def _read_whole(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if is_watched(tensor):
        access(original.__name__, tensor, False)
    return original(tensor, *args, **kwargs)


def _new(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """torch would take the key for the tensor's backend."""
    if is_watched(tensor):
        tensor = torch.empty(0, dtype=tensor.dtype, device=machine.CPU)
    return original(tensor, *args, **kwargs)


def install() -> None:
    library("_").fallback(torch.library.fallthrough_kernel, _KEY)
    for name in _READ_WITH_NO_OP:
        wrap(Tensor, name, traceable=True)(_read_whole)
    for name in ("new", "new_tensor"):
        wrap(Tensor, name, traceable=True)(_new)
