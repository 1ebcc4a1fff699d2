"""Sparse COO tensors, whose indices and values are dense tensors on the device."""

import functools
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import op_named
from harness._util.callers import where
from harness.sim.machine import limits, machine
from harness.sim.machine.clocks import Launch
from harness.sim.memory import storages
from harness.sim.ops import schemas

_SPARSE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
# These only assemble or take apart a sparse tensor, whatever its device.
_STRUCTURAL = """
    _indices _values indices values _nnz _dimI _dimV sparse_dim dense_dim is_coalesced _coalesced_
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors copy_sparse_to_sparse_
    sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_
""".split()  # noqa: SIM905


def host_view(tensor: Tensor) -> Tensor:
    return _assemble(tensor, *map(storages.host_view, (tensor._indices(), tensor._values())))


def to_device(
    host: Tensor, device: torch.device, op_name: str = "", launch: Launch | None = None
) -> Tensor:
    if host.layout is not torch.sparse_coo:
        raise NotImplementedError(
            f"{op_name} cannot run on simcuda, which has only dense and sparse COO "
            f"tensors. Use those, or {limits.elsewhere('cpu')}. Called at {where()}."
        )
    parts = host._indices(), host._values()
    return _assemble(host, *(storages.to_device(part, device, launch) for part in parts))


def follow_host(tensor: Tensor, host: Tensor, launch: Launch | None) -> None:
    """Give ``tensor`` the indices and values that an op has written to ``host``."""
    written = to_device(host, tensor.device, launch=launch)
    _structural("aten::copy_sparse_to_sparse_")(tensor, written)


def _assemble(like: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    assembled: Tensor = _structural("aten::_sparse_coo_tensor_with_dims_and_tensors")(
        like.sparse_dim(),
        like.dense_dim(),
        like.shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=like.is_coalesced(),
    )
    return assembled


@functools.cache
def _structural(name: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is None or kwargs["device"].type == "cpu":
            return op_named(name).redispatch(_SPARSE_CPU, *args, **kwargs)
        # A new sparse tensor starts with empty parts on the current device.
        kwargs["device"] = machine.resolve(kwargs["device"])
        with machine.using(kwargs["device"].index):
            return op_named(name).redispatch(_SPARSE_CPU, *args, **kwargs)

    return call


def structural(name: str) -> Any:
    """The kernel of an op that only assembles or takes apart a sparse tensor, or else None."""
    return _structural(name) if schemas.short_name(name) in _STRUCTURAL else None
