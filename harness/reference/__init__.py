"""What each collective computes, written for one process.

A function is named as in ``torch.distributed`` or ``torch.ops._c10d_functional``. It takes the
inputs of all members of the group, in group-rank order, and returns their outputs in that order.
``src`` and ``dst`` are positions in that list. Outputs are new tensors, except in the forms that
end in ``_`` or ``_out``. An async call computes what the plain one does.
"""

from harness.reference import comm
from harness.reference.autograd import gradients
from harness.reference.collectives import (
    UNSPECIFIED,
    Unspecified,
    all_gather,
    all_gather_coalesced,
    all_gather_into_tensor,
    all_gather_into_tensor_coalesced,
    all_reduce,
    all_reduce_coalesced,
    all_to_all,
    all_to_all_single,
    barrier,
    broadcast,
    gather,
    gather_into_tensor,
    reduce,
    reduce_scatter,
    reduce_scatter_tensor,
    reduce_scatter_tensor_coalesced,
    scatter,
)
from harness.reference.in_place import (
    all_gather_into_tensor_out,
    all_reduce_,
    all_reduce_coalesced_,
    broadcast_,
    reduce_scatter_tensor_out,
)
from harness.reference.messages import (
    all_gather_object,
    batch_isend_irecv,
    broadcast_object_list,
    gather_object,
    permute_tensor,
    scatter_object_list,
    send,
    send_object_list,
)

__all__ = [
    "UNSPECIFIED",
    "Unspecified",
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
    "all_gather_into_tensor_out",
    "all_gather_object",
    "all_gather_single",
    "all_gather_single_coalesced",
    "all_reduce",
    "all_reduce_",
    "all_reduce_coalesced",
    "all_reduce_coalesced_",
    "all_to_all",
    "all_to_all_single",
    "barrier",
    "batch_isend_irecv",
    "batch_p2p_ops",
    "broadcast",
    "broadcast_",
    "broadcast_object_list",
    "comm",
    "gather",
    "gather_into_tensor",
    "gather_object",
    "gather_single",
    "gradients",
    "irecv",
    "isend",
    "monitored_barrier",
    "permute_tensor",
    "recv",
    "recv_object_list",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
    "reduce_scatter_tensor_out",
    "scatter",
    "scatter_object_list",
    "send",
    "send_object_list",
]

all_gather_single = all_gather_into_tensor
all_gather_single_coalesced = all_gather_into_tensor_coalesced
reduce_scatter_single = reduce_scatter_tensor
reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
gather_single = gather_into_tensor
monitored_barrier = barrier
# One definition covers both ends of a message.
recv = isend = irecv = send
recv_object_list = send_object_list
batch_p2p_ops = batch_isend_irecv
