"""One call of an op: its tensors become host views, and its results tensors on the device."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, strided

from harness._util import regions
from harness._util.callers import where
from harness.sim.machine import CPU, machine
from harness.sim.machine.clocks import Launch
from harness.sim.machine.observers import Touch
from harness.sim.memory import pinning, storages, values
from harness.sim.ops import schemas, sparse
from harness.sim.ops.schemas import Op, Slot

_FEW_ELEMENTS = 2**11  # no product of two such tensors is large


class OnHost(NamedTuple):
    """A result that CUDA leaves on the CPU."""

    tensor: Tensor


class Call:
    """Making one binds the arguments. Every op does, so what few need has a default here."""

    device: torch.device | None = None  # of its results
    index: int | None = None  # of that device, if it is a GPU
    first_name = ""  # of the argument that has decided the device
    conflict: tuple[str, torch.device] | None = None  # an argument on another device
    read_on_host: tuple[Tensor, ...] = ()  # CPU tensors that CUDA accepts
    planned: list[storages.Backing] | None = None  # the blocks for its results
    launch: Launch | None = None
    has_large_input = False
    _on_host: tuple[int, ...] = ()

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.written: dict[int, tuple[Tensor, Tensor]] = {}  # host view and device tensor
        self.touches: list[Touch] = []  # of the devices' memory
        self.host_args, self.host_kwargs = host_args, host_kwargs = list(args), kwargs.copy()
        for slot in op.slots:
            if isinstance(key := slot.key, str):
                if key in kwargs:
                    host_kwargs[key] = self._bind(kwargs[key], slot)
            elif key < len(args):
                host_args[key] = self._bind(args[key], slot)
        if op.takes_device and self.conflict is None:
            self._place()
        self.index = gpu_index(self.device)

    def _bind(self, value: Any, slot: Slot) -> Any:
        if not isinstance(value, Tensor):
            if isinstance(value, list):
                return [self._bind(each, slot) for each in value]
            return value if value is None or self.op.takes_numbers else schemas.tensor_for(value)
        device, is_on_host, is_written = value.device, value.is_cpu, slot.is_written
        is_taken = is_on_host and (slot.may_be_on_host or (slot.may_be_scalar and not value.ndim))
        if is_taken and not is_written:
            self.read_on_host += (value,)
            return value
        if self.device is None:
            self.device, self.first_name = device, slot.name
        elif device != self.device and self.conflict is None:
            self.conflict = slot.name, device
        if value.numel() > _FEW_ELEMENTS:
            self.has_large_input = True
        if is_on_host:
            self._on_host += (id(value),)
            return value
        if value.layout is not strided:
            host = sparse.host_view(value)
            self.touches += storages.touches_of(value, is_written)
        elif slot.is_template:  # it may have no memory: it was freed, or it is a FakeTensor
            host = _template_for(value)
        else:
            backing = storages.backing_of(value.untyped_storage())
            view = storages.view_of(value)
            host = storages.view_on_host(value, backing, view, is_written, self.op.keeps_shapes)
            self.touches.append((backing, view, is_written))
        if is_written:
            self.written[id(host)] = host, value
        return host

    def _place(self) -> None:
        """Find the device of the result, for an op that can be given one."""
        if (asked := self.kwargs.get("device")) is not None:
            self.device = machine.resolve(asked)
        is_ours = self.device is None or gpu_index(self.device) is not None
        self.host_kwargs["device"] = CPU if is_ours else self.device
        if self.kwargs.get("pin_memory") and is_ours:
            raise RuntimeError(f"Only dense CPU tensors can be pinned. At {where()}.")
        for hint in ("pin_memory", "non_blocking"):
            self.host_kwargs.pop(hint, None)

    def wrap(self, result: Any) -> Any:
        """Turn what the host has computed into what the op returns."""
        for host, tensor in self.written.values():
            if tensor.layout is not strided:
                sparse.follow_host(tensor, host, self.launch)
            elif not self.op.keeps_shapes:
                storages.follow_host(tensor, host, self.launch)
        if self.index is not None:
            return self._lift(result)
        return pinning.label(result) if self.kwargs.get("pin_memory") else result

    def _lift(self, value: Any) -> Any:
        device: Any = self.device
        if isinstance(value, Tensor):
            if self.written and (written := self.written.get(id(value))) is not None:
                return written[1]
            if self._on_host and id(value) in self._on_host:
                return value
            if value.layout is not strided or value.is_quantized or value.is_nested:
                return sparse.to_device(value, device, self.op.name, self.launch)
            if not (is_filled := self.op.fills_results):
                storages.poison(value)
            return storages.to_device(value, device, self.launch, is_filled, self.planned)
        if isinstance(value, (list, tuple)):
            if isinstance(value, OnHost):
                return value.tensor
            return type(value)([self._lift(each) for each in value])
        return value


def _template_for(tensor: Tensor) -> Tensor:
    view = tensor.shape, tensor.stride(), 0, tensor.dtype
    if tensor.nbytes > values.FLOAT_LIMIT:
        return storages.tensor_at(values.new_storage(regions.span(view)[1]), view)
    return torch.empty_strided(*view[:2], dtype=tensor.dtype, device=CPU)


@functools.cache  # asking a device for its type is slow
def gpu_index(device: torch.device | None) -> int | None:
    return device.index if device is not None and device.type == "cuda" else None
