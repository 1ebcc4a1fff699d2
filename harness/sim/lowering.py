"""Swapping one call's tensors for host views, and its results for tensors on the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, strided

from harness.sim import memory, schemas, sparse
from harness.sim.machine import CPU
from harness.sim.races.clocks import Op
from harness.sim.schemas import Slot


class OnHost(NamedTuple):
    """A result that CUDA leaves on the CPU."""

    tensor: Tensor


class Call:
    """The tensors of one call. Every op makes one, so what few need has a default in the class."""

    device: torch.device | None = None  # of its first tensor
    first_name = ""
    conflict: tuple[str, torch.device] | None = None  # an argument on another device
    read_on_host: tuple[Tensor, ...] = ()  # CPU tensors that CUDA accepts
    op: Op | None = None  # in the model of streams
    fills_results = True
    _on_host: tuple[int, ...] = ()

    def __init__(self, name: str, takes_numbers: bool) -> None:
        self._name = name
        self._takes_numbers = takes_numbers
        self.written: dict[int, tuple[Tensor, Tensor]] = {}  # host view and sim tensor
        self.touches: list[Any] = []  # of the devices' memory

    def lower(self, value: Any, slot: Slot) -> Any:
        if not isinstance(value, Tensor):
            if isinstance(value, list):
                return [self.lower(each, slot) for each in value]
            return value if value is None or self._takes_numbers else schemas.tensor_for(value)
        _, name, is_written, may_be_on_host, may_be_host_scalar, is_template = slot
        is_on_host = value.is_cpu
        if (
            is_on_host
            and not is_written
            and (may_be_on_host or (may_be_host_scalar and value.dim() == 0))
        ):
            self.read_on_host += (value,)
            return value
        if self.device is None:
            self.device, self.first_name = value.device, name
        elif value.device != self.device and self.conflict is None:
            self.conflict = name, value.device
        if is_on_host:
            self._on_host += (id(value),)
            return value
        if value.layout is not strided:
            host = sparse.host_view(value)
            self.touches += memory.touches_of(value, is_written)
        elif is_template:  # it may have no memory: it was freed, or it is a FakeTensor
            host = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CPU)
        else:
            backing = memory.backing_of(value.untyped_storage())
            view = value.shape, value.stride(), value.storage_offset(), value.dtype
            host = memory.view_on_host(value, backing, view, is_written)
            self.touches.append((backing, view, is_written))
        if is_written:
            self.written[id(host)] = host, value
        return host

    def follow_writes(self) -> None:
        __tracebackhide__ = True
        for host, tensor in self.written.values():
            (memory if tensor.layout is strided else sparse).follow_host(tensor, host, self.op)

    def lift(self, value: Any, device: torch.device) -> Any:
        __tracebackhide__ = True
        if isinstance(value, Tensor):
            if self.written and (written := self.written.get(id(value))) is not None:
                return written[1]
            if self._on_host and id(value) in self._on_host:
                return value
            if value.layout is strided and not (value.is_quantized or value.is_nested):
                return memory.to_sim(value, device, self.op, self.fills_results)
            return sparse.to_sim(value, device, self._name, self.op)
        if isinstance(value, (list, tuple)):
            if isinstance(value, OnHost):
                return value.tensor
            return type(value)([self.lift(each, device) for each in value])
        return value
