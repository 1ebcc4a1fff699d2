"""Sparse COO tensors on sim, which hold sim tensors as their indices and values."""

import functools
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import has_kernel, op_named, op_names, register
from harness.sim import machine, memory
from harness.sim.races.clocks import Op

_SPARSE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
# These only assemble or take apart a sparse tensor, whatever its device.
_STRUCTURAL = frozenset(
    [
        "_indices",
        "_values",
        "indices",
        "values",
        "_nnz",
        "_dimI",
        "_dimV",
        "sparse_dim",
        "dense_dim",
        "is_coalesced",
        "_coalesced_",
        "_sparse_coo_tensor_with_dims",
        "_sparse_coo_tensor_with_dims_and_tensors",
        "copy_sparse_to_sparse_",
        "sparse_resize_",
        "sparse_resize_and_clear_",
        "resize_as_sparse_",
    ]
)


def host_view(tensor: Tensor) -> Tensor:
    return _assemble(
        tensor, memory.host_view(tensor._indices()), memory.host_view(tensor._values())
    )


def to_sim(host: Tensor, device: torch.device, op_name: str = "", op: Op | None = None) -> Tensor:
    if host.layout is not torch.sparse_coo:
        raise NotImplementedError(
            f"{op_name} cannot run on {machine.NAME}, which has only dense and sparse COO "
            f"tensors. Run this test with device='cpu'. Called at {machine.where()}."
        )
    return _assemble(
        host, memory.to_sim(host._indices(), device, op), memory.to_sim(host._values(), device, op)
    )


def follow_host(tensor: Tensor, host: Tensor, op: Op | None) -> None:
    """An op that wrote to ``host`` may have given it new indices and values."""
    _structural("aten::copy_sparse_to_sparse_")(tensor, to_sim(host, tensor.device, op=op))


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
        before = machine.exchange_index(kwargs["device"].index)
        try:
            return op_named(name).redispatch(_SPARSE_CPU, *args, **kwargs)
        finally:
            machine.exchange_index(before)

    return call


def install() -> None:
    from harness.sim.kernels import Kernel

    def kernel_for(name: str) -> Any:
        is_structural = name.removeprefix("aten::").partition(".")[0] in _STRUCTURAL
        return _structural(name) if is_structural else Kernel(name)

    for name in op_names("aten"):
        if has_kernel(name, "SparseCPU"):
            register(name, "SparsePrivateUse1", kernel_for(name))
