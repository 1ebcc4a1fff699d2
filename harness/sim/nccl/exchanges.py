"""Collectives that only copy. NCCL counts their elements, where gloo insists on equal shapes.

Everything here works on host views.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from harness.sim.nccl import transfers
from harness.sim.nccl.operations import Operation


def launch(call: Operation, gloo: dist.ProcessGroupGloo) -> dist.Work:
    inputs, outputs, size = call.inputs, call.outputs, gloo.size()
    if call.name == "alltoall_":  # no rank can tell from its own lists that all are even
        return _all_to_all(call, gloo, inputs, outputs)
    if call.name == "allgather_" and any(each.shape != inputs[0].shape for each in outputs):
        if any(each.numel() != inputs[0].numel() for each in outputs):
            return _all_to_all(call, gloo, inputs * size, outputs)
        return _gather_into_copies(call)
    is_flat = all(tensor.is_contiguous() for tensor in call.tensors)
    if is_flat and call.name == "allgather_into_tensor_coalesced_":  # whose dtypes may differ, too
        rows = [tensor.view(size, tensor.numel() // size) for tensor in outputs]
        by_sender = [tensor[sender] for sender in range(size) for tensor in rows]
        return _all_to_all(call, gloo, inputs * size, by_sender)
    if is_flat and call.name == "_allgather_base_":
        call.args[:2] = outputs[0].view(-1), inputs[0].view(-1)
    if any(tensor.is_complex() or _is_float8(tensor) for tensor in call.tensors):
        call.convert_tensors(_in_a_dtype_of_gloo)
        return transfers.followed_by([call.on_gloo()], outputs, lambda: None)
    return call.on_gloo()


def _is_float8(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 and tensor.is_floating_point()


def _in_a_dtype_of_gloo(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.view(torch.uint8) if _is_float8(tensor) else tensor


def _gather_into_copies(call: Operation) -> dist.Work:
    """Gather by gloo's usual all-gather, which a peer with other shapes may be making."""
    outputs, own = call.outputs, _bytes(call.inputs[0])
    copies = [torch.empty_like(own) for _ in outputs]
    call.args[:2] = [copies], [own]
    return transfers.followed_by([call.on_gloo()], outputs, lambda: _fill(outputs, copies))


def _all_to_all(
    call: Operation,
    gloo: dist.ProcessGroupGloo,
    sent: list[Tensor],
    received: list[Tensor],
) -> dist.Work:
    """Exchange two lists, each with equally many tensors for each rank, in the ranks' order."""
    outgoing = torch.cat([_bytes(tensor) for tensor in sent])
    sizes = [tensor.nbytes for tensor in received]
    incoming = outgoing.new_empty(sum(sizes))

    def by_rank(tensors: list[Tensor]) -> list[int]:
        each = len(tensors) // gloo.size()
        return [sum(t.nbytes for t in tensors[i : i + each]) for i in range(0, len(tensors), each)]

    options = call.with_timeout(dist.AllToAllOptions())
    work = dist.ProcessGroupGloo.alltoall_base(  # type: ignore[attr-defined]
        gloo, incoming, outgoing, by_rank(received), by_rank(sent), options
    )

    pieces = list(incoming.split_with_sizes(sizes))
    return transfers.followed_by([work], call.outputs, lambda: _fill(received, pieces))


def _bytes(tensor: Tensor) -> Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _fill(outputs: list[Tensor], pieces: list[Tensor]) -> None:
    for output, piece in zip(outputs, pieces, strict=True):
        if output.numel():  # the clone aligns the bytes
            output.copy_(piece.clone().view(output.dtype).view(output.shape))
