"""The C++ under ``torch.cuda.comm``, ``torch.cuda.nccl`` and ``DataParallel``.

These move tensors between the devices of one process, so they are all copies.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.sim.machine import CPU, machine

_REDUCTIONS = (torch.add, torch.mul, torch.maximum, torch.minimum)  # in the order of NCCL's codes


def _device(index: int) -> torch.device:
    if index < 0:
        raise RuntimeError(f"Expected non-negative device index, but got {index}")
    return torch.device("cuda", machine.index_of(index))


def _require_on_devices(tensors: Sequence[Tensor], role: str) -> None:
    for position, tensor in enumerate(tensors):
        if tensor.device.type != "cuda":
            raise RuntimeError(
                f"Expected all {role} tensors to be CUDA tensors, but {role} tensor at index "
                f"{position} has device '{tensor.device}'"
            )


def _copy_each(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
    for position, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if source.shape != target.shape:
            raise RuntimeError(
                f"Output tensor at index {position} has incorrect shape: {list(target.shape)}. "
                f"Expected {list(source.shape)}"
            )
    return [target.copy_(source) for source, target in zip(sources, targets, strict=True)]


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(_device(index)) for index in devices]


def _broadcast_out(tensor: Tensor, out: Sequence[Tensor]) -> list[Tensor]:
    _require_on_devices(out, "output")
    return _copy_each([tensor] * len(out), out)


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError(f"All tensors must be on devices[0]: {devices[0]}")
    copies = ([each.detach().to(_device(i), copy=True) for each in tensors] for i in devices[1:])
    return [list(tensors), *copies]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    if not devices:
        raise RuntimeError("Expected at least one device to scatter to")
    if sizes is not None and len(sizes) != len(devices):
        raise RuntimeError(
            "Expected devices and chunk_sizes to be of same length, but got "
            f"len(devices) = {len(devices)} and len(chunk_sizes) = {len(sizes)}"
        )
    chunks = (
        tensor.chunk(len(devices), dim) if sizes is None else tensor.split_with_sizes(sizes, dim)
    )
    return [chunk.to(_device(index)) for chunk, index in zip(chunks, devices, strict=False)]


def _scatter_out(tensor: Tensor, out: Sequence[Tensor], dim: int, streams: Any) -> list[Tensor]:
    if not out:
        raise RuntimeError("Expected at least one output tensor to scatter to")
    _require_on_devices(out, "output")
    return _copy_each(tensor.split_with_sizes([each.size(dim) for each in out], dim), out)


def _gather(tensors: Sequence[Tensor], dim: int, destination: int | None) -> Tensor:
    if not tensors:
        raise RuntimeError("Expected at least one tensor to gather from")
    _require_on_devices(tensors, "input")
    target = CPU if destination == -1 else _device(machine.index_of(destination))
    return torch.cat([each.to(target, tensors[0].dtype) for each in tensors], dim)


def _gather_out(tensors: Sequence[Tensor], out: Tensor, dim: int) -> Tensor:
    return _copy_each([_gather(tensors, dim, out.get_device())], [out])[0]


def _flat(inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs of a single-process NCCL call, all on the first one's device."""
    _require_on_devices(inputs, "input")
    if len({each.device for each in inputs}) != len(inputs):
        raise RuntimeError("inputs must be on unique devices")
    return [each.detach().view(-1).to(inputs[0].device) for each in inputs]


def _reduced(inputs: Sequence[Tensor], op: int) -> Tensor:
    return functools.reduce(_REDUCTIONS[op], _flat(inputs))


def _fill(outputs: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    _copy_each(values, [each.detach().view(-1) for each in outputs])


def _nccl_all_reduce(inputs: list[Tensor], outputs: list[Tensor], op: int, *_: Any) -> None:
    _fill(outputs, [_reduced(inputs, op)] * len(outputs))


def _nccl_reduce(inputs: list[Tensor], output: Tensor, root: int, op: int, *_: Any) -> None:
    _fill([output], [_reduced(inputs, op)])


def _nccl_broadcast(inputs: list[Tensor], root: int, *_: Any) -> None:
    _fill(inputs, [_flat(inputs)[root]] * len(inputs))


def _nccl_all_gather(inputs: list[Tensor], outputs: list[Tensor], *_: Any) -> None:
    _fill(outputs, [torch.cat(_flat(inputs))] * len(outputs))


def _nccl_reduce_scatter(inputs: list[Tensor], outputs: list[Tensor], op: int, *_: Any) -> None:
    _fill(outputs, _reduced(inputs, op).chunk(len(outputs)))


def install() -> None:
    for function in (
        *(_broadcast, _broadcast_out, _broadcast_coalesced),
        *(_scatter, _scatter_out, _gather, _gather_out),
        *(_nccl_all_reduce, _nccl_reduce, _nccl_broadcast, _nccl_all_gather, _nccl_reduce_scatter),
    ):
        vars(torch._C)[function.__name__] = function
