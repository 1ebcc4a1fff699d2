"""Running any op on sim: check its devices as CUDA would, then compute on host views."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import has_kernel, library, native, op_named, op_names, register
from harness.sim import (
    foresight,
    generators,
    host_memory,
    machine,
    memory,
    op_rules,
    schemas,
    streams,
    unchecked,
    usage,
)
from harness.sim.lowering import Call
from harness.sim.machine import CPU
from harness.sim.op_rules import asserts
from harness.sim.races import copies, picking, pinned, tracking
from harness.sim.races.observers import observers
from harness.sim.schemas import Slot

_EXPLICIT = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_UNINITIALISED = frozenset(
    ["empty", "empty_strided", "empty_like", "empty_permuted", "new_empty", "new_empty_strided"]
)
_TORCHS_OWN = ("aten::", "prims::", "c10d::", "_c10d_functional", "fsdp::", "inductor::")
_MAY_MIX_DEVICES = ("copy_", "fill_")
# In training they update their running statistics, the fourth and fifth arguments, unannounced.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm")
_AUTOCAST_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_COMMON_VIEWS = ("aten::as_strided", "aten::view", "aten::_reshape_alias")  # spared the fallback
# A random op leaves the generator alone when this argument is 0 or False.
_RANDOM_SWITCHES = ("dropout_p", "train", "training")


class Kernel:
    """One op. It is analysed on first use, since a rank registers thousands and calls a few.

    ``compute`` stands in for the op's CPU kernel, and takes the same arguments.
    """

    def __init__(self, name: str, compute: Callable[..., Any] | None = None) -> None:
        self._name = name
        self._stand_in = compute
        self._slots: list[Slot] | None = None

    def _analyse(self) -> list[Slot]:
        op = op_named(self._name)
        self._short = short = schemas.short_name(self._name)
        arguments = op._schema.arguments
        self._call: Callable[..., Any] = op_rules.around(self._name, self._stand_in or op._op)
        if short == "_efficientzerotensor":  # which has no memory to point at
            self._call = torch.ops.aten.zeros.default
        # Attention's backward ops have the tag too, but they only replay what forward drew.
        self._is_random = torch.Tag.nondeterministic_seeded in op.tags and "backward" not in short
        self._switch = next(
            ((at, a.default_value) for at, a in enumerate(arguments) if a.name in _RANDOM_SWITCHES),
            None,
        )
        self._takes_device = any(a.name == "device" and a.kwarg_only for a in arguments)
        self._takes_numbers = schemas.takes_numbers(self._name)
        self._is_copy = short in ("copy_", "_to_copy")
        self._may_block = schemas.may_block_the_host(self._name)
        self._is_uninitialised = short in _UNINITIALISED
        self._touches_more_or_less = short in picking.PICKERS or short in _BATCH_NORMS
        self._slots = schemas.slots_of(self._name)
        return self._slots

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        slots = self._analyse() if self._slots is None else self._slots
        if asserts.first is not None and not self._is_uninitialised:  # which launches nothing
            raise asserts.error()
        host_args, host_kwargs = list(args), kwargs.copy()
        call = Call(self._name, self._takes_numbers)
        for slot in slots:
            if isinstance(key := slot.key, str):
                if key in kwargs:
                    host_kwargs[key] = call.lower(kwargs[key], slot)
            elif key < len(args):
                host_args[key] = call.lower(args[key], slot)
        if call.conflict is not None and self._short not in _MAY_MIX_DEVICES:
            return self._run_mixed(call, args, kwargs)

        device = call.device
        if self._takes_device:
            device = self._place(device, kwargs, host_kwargs)
        if usage.capacity is not None:
            foresight.admit_result(self._name, device, host_args, host_kwargs)
        if self._is_copy and device is not None:
            source = args[self._short == "copy_"]
            if isinstance(source, Tensor) and source.device != device:
                return self._copy_across(call, source, device, kwargs, host_args, host_kwargs)
        if device is None or (index := _simulated_index(device)) is None:
            result = self._compute(call, device, host_args, host_kwargs)
            return host_memory.label(result) if kwargs.get("pin_memory") else result
        if tracking.is_on:
            if self._touches_more_or_less:
                self._correct_touches(call, host_args)
            for tensor in call.read_on_host:
                pinned.access(self._short, tensor, False)
            call.op = tracking.launch(self._short, index, call.touches, not self._is_uninitialised)
        if self._may_block and schemas.blocks_the_host(self._short, args, kwargs):
            streams.current_stream(index).synchronize()
        result = self._compute(call, device, host_args, host_kwargs)
        if self._is_uninitialised and result.layout is torch.strided:
            call.fills_results = False
            memory.poison(result)
        elif observers and call.op is not None:
            for observer in observers:
                observer.computed(call.op)
        return call.lift(result, device)

    def _place(
        self, device: torch.device | None, kwargs: dict[str, Any], host_kwargs: dict[str, Any]
    ) -> torch.device | None:
        """The device of the result, for an op that can be given one."""
        if (asked := kwargs.get("device")) is not None:
            device = machine.resolve(asked)
        host_kwargs["device"] = CPU if device is None or device.type == machine.TYPE else device
        if kwargs.get("pin_memory") and host_kwargs["device"] != device:
            raise RuntimeError(f"Only dense CPU tensors can be pinned. At {machine.where()}.")
        for hint in ("pin_memory", "non_blocking"):
            host_kwargs.pop(hint, None)
        return device

    def _correct_touches(self, call: Call, host_args: list[Any]) -> None:
        if self._short in _BATCH_NORMS:
            if host_args[5] and host_args[3] is not None:
                at = sum(tensor is not None for tensor in host_args[:3])
                statistics = call.touches[at : at + 2]
                call.touches += [(owner, view, True) for owner, view, _ in statistics]
        elif call.touches and host_args[0].layout is torch.strided and host_args[0].dim():
            owner, view, is_write = call.touches[0]
            call.touches[0] = owner, picking.picked(self._short, view, host_args), is_write

    def _copy_across(
        self,
        call: Call,
        source: Tensor,
        device: torch.device,
        kwargs: dict[str, Any],
        host_args: list[Any],
        host_kwargs: dict[str, Any],
    ) -> Any:
        """Between two devices, or a device and the host."""
        __tracebackhide__ = True
        is_new = self._short == "_to_copy"
        non_blocking = bool(kwargs.get("non_blocking") or any(host_args[2:]))
        is_simulated = device.type == machine.TYPE
        if tracking.is_on:
            copies.prepare(host_args[:2])
        result = self._compute(call, device, host_args, host_kwargs)
        if is_simulated:
            result = call.lift(result, device)
        ends = (source.device, device)
        if any(end.type not in ("cpu", machine.TYPE) for end in ends) or not result.numel():
            return result
        if is_new and device.type == "cpu" and (non_blocking or kwargs.get("pin_memory")):
            result = host_memory.label(result)
        if tracking.is_on:
            copies.judge(self._short, source, result, non_blocking, is_new)
        if not non_blocking and any(end.type == "cpu" for end in ends):
            streams.current_stream(device if is_simulated else source.device).synchronize()
        return result

    def _compute(self, call: Call, device: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # The first test is the quicker. CPU autocast is meant for the user's CPU tensors.
        if _is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
            with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU):
                return self._compute(call, device, args, kwargs)
        try:
            if self._is_random and self._draws(args):
                result = generators.run_seeded(self._call, device, args, kwargs)
            else:
                result = self._call(*args, **kwargs)
        except NotImplementedError as error:
            if "from the 'CPU' backend" not in str(error):
                raise
            raise _no_cpu_kernel(self._name) from None
        if call.written:
            call.follow_writes()
        return result

    def _draws(self, args: list[Any]) -> bool:
        if self._switch is None:
            return True
        position, default = self._switch
        return bool((args[position] if position < len(args) else default) != 0)

    def _run_mixed(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # These work through other ops, which each decide: one list may span several devices.
        if self._short.startswith("_foreach_") or self._short == "_pack_padded_sequence":
            return native(self._name)(*args, **kwargs)
        assert call.conflict is not None
        name, device = call.conflict
        first = (call.first_name, call.device)
        error = RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first[1]} and {device}! In {self._name}, {first[0]!r} is on {first[1]} and "
            f"{name!r} is on {device}. Called at {machine.where()}."
        )
        raise machine.fault(error)


@functools.cache  # asking a device for its type is slow
def _simulated_index(device: torch.device) -> int | None:
    return device.index if device.type == machine.TYPE else None


def _no_cpu_kernel(name: str) -> NotImplementedError:
    if name.startswith("aten::"):
        return machine.refusal(name, "kernel for it, since the CPU has none", "Use another op")
    return machine.refusal(
        name,
        "GPU for a compiled CUDA kernel, and finds no CPU kernel for this op",
        f"Give it one with torch.library.register_kernel({name!r}, 'cpu', function)",
    )


@functools.cache
def kernel_for(name: str) -> Callable[..., Any]:
    return native(name) if schemas.reads_no_data(name) else Kernel(name)


def supply(stand_ins: dict[str, Callable[..., Any]]) -> None:
    """Give the device these aten ops, as functions of CPU tensors. Older torches lack a few."""
    for name, compute in stand_ins.items():
        if torch._C._dispatch_has_kernel(name := f"aten::{name}"):
            register(name, "PrivateUse1", Kernel(name, compute))


def _fallback(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = op.name()
    if not name.startswith(_TORCHS_OWN) and has_kernel(name, "CPU"):
        unchecked.warn(
            f"the CUDA kernel of {name}",
            "The CPU's ran instead" if has_kernel(name, "CUDA") else "None is registered here",
        )
    return kernel_for(name)(*args, **kwargs)


def _resize(tensor: Tensor, size: list[int], **options: Any) -> Tensor:
    shaped = torch.empty(size, device="meta", **options)
    if tuple(size) != tensor.shape or options.get("memory_format") is not None:
        return _set(
            tensor, tensor.untyped_storage(), tensor.storage_offset(), size, shaped.stride()
        )
    return tensor


def _set(tensor: Tensor, storage: Any, offset: Any, size: Any, stride: Any = ()) -> Tensor:
    stride = stride or torch.empty(size, device="meta").stride()
    if storage.device == tensor.device and 0 not in size:
        last = offset + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
        if (needed := (last + 1) * tensor.element_size()) > storage.nbytes():
            memory.resize(storage, needed)
    memory.set_storage(tensor, storage, offset, size, stride)
    return tensor


_BY_HAND: dict[str, Callable[..., Any]] = {
    "aten::resize_": _resize,
    "aten::set_": lambda t: _set(t, memory.new_storage(0, t.device), 0, [0]),
    "aten::set_.source_Storage": lambda t, s: _set(t, s, 0, [s.nbytes() // t.element_size()]),
    "aten::set_.source_Storage_storage_offset": _set,
    "aten::set_.source_Tensor": lambda t, other: _set(
        t, other.untyped_storage(), other.storage_offset(), other.shape, other.stride()
    ),
    "aten::record_stream": streams.record_stream,
    "aten::_lazy_clone": torch.clone,  # copy-on-write would move the memory from under us
}


def _computes_by_itself(name: str) -> bool:
    """Whether torch has a kernel that would build the op from others, bypassing the fallback.

    That takes several trips through Python, and can round differently from the CPU.
    """
    if not any(has_kernel(name, key) for key in _EXPLICIT):
        return False
    packet, _, overload = name.partition(".")
    if packet.removeprefix("aten::") in schemas.METADATA_OPS:
        return False
    returns = torch._C._get_schema(packet, overload).returns
    if any(each.alias_info for each in returns):  # the tags are slow to fetch for every op
        return isinstance(kernel_for(name), Kernel)
    return True


def install() -> None:
    library("_").fallback(_fallback, "PrivateUse1")
    for name in op_names("aten"):
        if name in _BY_HAND:
            register(name, "PrivateUse1", _BY_HAND[name])
        elif name in _COMMON_VIEWS:
            register(name, "PrivateUse1", native(name))
        elif _computes_by_itself(name):
            register(name, "PrivateUse1", Kernel(name))
