"""Ops that touch other elements than their schemas say, as an embedding's few rows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.autograd import unobserved
from harness._util.regions import Picked
from harness.sim.machine import machine
from harness.sim.machine.captures import captures
from harness.sim.machine.pending import pending
from harness.sim.memory import values
from harness.sim.ops.call import Call
from harness.sim.ops.schemas import leaves, map_tensors
from harness.stand_ins import state

aten = torch.ops.aten
# Each reads what the ops behind it touch of their first argument, given that many of the next.
_READERS: dict[tuple[Callable[..., Tensor], int], str] = {
    (aten.index, 1): "index _unsafe_index index_put_ _index_put_impl_",
    (aten.index_select, 2): "index_select index_copy_ index_add_ index_fill_ index_reduce_",
    (aten.gather, 2): "gather scatter_ scatter_add_ scatter_reduce_",
    (aten.take, 1): "take put_",
    (aten.masked_select, 1): "masked_select",
    (aten.embedding, 1): "embedding _embedding_bag _embedding_bag_forward_only",
}
_PICKERS = {name: reader for reader, names in _READERS.items() for name in names.split()}
# In training they update their running statistics, the fourth and fifth arguments, unannounced.
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm")
OPS = frozenset([*_PICKERS, *_BATCH_NORMS])


def correct_touches(call: Call) -> None:
    args, touches = call.host_args, call.touches
    if call.op.short in _BATCH_NORMS:
        if args[5] and args[3] is not None:
            at = sum(tensor is not None for tensor in args[:3])
            touches += [(block, view, True) for block, view, _ in touches[at : at + 2]]
    elif (
        machine.observers.launched
        and touches
        and args[0].layout is torch.strided
        and args[0].dim()
        and not (state.is_on and any(map(values.is_missing, leaves(args))))
        and not (captures or pending.before(touches[1:]))  # the indexes are not there yet
    ):
        (reader, count), (block, view, is_write) = _PICKERS[call.op.short], touches[0]
        indexes = map_tensors(torch.clone, args[1 : 1 + count])  # the program may reuse its own
        touches[0] = block, Picked(view, functools.partial(_pick, reader, indexes)), is_write


def _pick(reader: Callable[..., Tensor], indexes: list[Any], starts: Any) -> Any:
    try:
        with unobserved():
            return reader(torch.from_numpy(starts), *indexes).numpy()
    except (IndexError, RuntimeError):  # which the op itself has raised too
        return starts[:0]
